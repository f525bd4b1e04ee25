fn misuse(qp: &ferroce::QueuePair) {
    qp.post(ferroce::Request::send("racing")).unwrap();
}

fn main() {}
