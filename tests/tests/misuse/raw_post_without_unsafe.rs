fn misuse(qp: &mut ferroce::raw::QueuePair) {
    qp.post_send(&mut []).unwrap();
}

fn main() {}
