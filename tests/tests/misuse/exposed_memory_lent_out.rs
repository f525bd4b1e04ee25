fn misuse(memory: &ferroce::ExposedMemory) -> &[u8] {
    memory
}

fn main() {}
