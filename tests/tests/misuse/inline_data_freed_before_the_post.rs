fn misuse(qp: &mut ferroce::QueuePair) {
    let mut batch = qp.batch();
    let bytes = vec![0u8; 8];
    batch.push(ferroce::Request::send(&bytes[..])).unwrap();
    // The batch is posted when it is dropped, which is after the bytes are.
}

fn main() {}
