fn misuse(mut frozen: ferroce::FrozenBuffer) {
    frozen[0] = 1;
}

fn main() {}
