fn misuse(qp: &mut ferroce::QueuePair, buffer: ferroce::Buffer) -> usize {
    qp.receive(0, buffer).unwrap();
    buffer.capacity()
}

fn main() {}
