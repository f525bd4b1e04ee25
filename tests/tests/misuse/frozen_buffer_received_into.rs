fn misuse(qp: &mut ferroce::QueuePair, frozen: ferroce::FrozenBuffer) {
    qp.receive(0, frozen).unwrap();
}

fn main() {}
