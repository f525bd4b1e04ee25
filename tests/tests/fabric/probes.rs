//! Probing for messages, and cancelling receives.

use crate::harness::{
    LONG, SIZES, await_signal, cases, exhaust_buffer_credit, pattern, refused, signal,
};
use ferroce_fabric::{Endpoint, ErrorKind, Job, Result};
use std::time::{Duration, Instant};

cases! {
    a_probe_tells_the_length_and_leaves_the_message: 2;
    a_probe_finds_a_deferred_message_with_or_without_waiting: 2;
    a_cancelled_receive_takes_no_message: 2;
    a_cancel_that_races_with_a_message_loses_none: 2;
}

fn a_probe_tells_the_length_and_leaves_the_message(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    if job.rank() == 1 {
        await_signal("empty");
        let mut sends = (0..).zip(SIZES);
        sends.try_for_each(|(tag, size)| endpoint.send(0, tag, &pattern(size, size)).map(drop))?;
        return endpoint.barrier();
    }
    refused(
        endpoint.probe(2, 0, LONG),
        ErrorKind::InvalidInput,
        "cannot probe: there is no rank 2",
    );
    assert_eq!(endpoint.probe(None, None, Duration::ZERO)?, None);
    assert_eq!(endpoint.probe(1, 0, Duration::from_millis(5))?, None);
    signal("empty");
    assert_eq!(endpoint.probe(1, 4, LONG)?.unwrap().bytes, SIZES[4]);
    for (tag, size) in (0..).zip(SIZES) {
        let envelope = endpoint.probe(None, None, LONG)?.unwrap();
        assert_eq!((envelope.from.rank, envelope.tag, envelope.bytes), (1, tag, size));
        assert_eq!(endpoint.probe(1, tag, Duration::ZERO)?, Some(envelope));
        let mut bytes = vec![0u8; envelope.bytes];
        assert_eq!(endpoint.receive(None, None, &mut bytes)?.wait()?, envelope);
        assert!(bytes == pattern(size, size));
    }
    assert_eq!(endpoint.probe(None, None, Duration::ZERO)?, None);
    endpoint.barrier()
}

fn a_probe_finds_a_deferred_message_with_or_without_waiting(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    if job.rank() == 1 {
        exhaust_buffer_credit(endpoint, 0, 0)?;
        for (tag, size) in [(1, 10), (2, 20_000), (2, 30)] {
            endpoint.send(0, tag, &pattern(size, size))?;
        }
        return endpoint.barrier();
    }
    assert_eq!(endpoint.probe(1, 1, LONG)?.unwrap().bytes, 10);
    for size in [20_000, 30] {
        let start = Instant::now();
        let envelope = loop {
            assert!(start.elapsed() < LONG);
            assert_eq!(endpoint.probe(None, 3, Duration::ZERO)?, None);
            if let Some(envelope) = endpoint.probe(None, 2, Duration::ZERO)? {
                break envelope;
            }
        };
        // This probe stays posted, and must not report the message once that has been received.
        endpoint.probe(1, 2, Duration::ZERO)?;
        let mut bytes = vec![0u8; envelope.bytes];
        endpoint.receive(1, 2, &mut bytes)?;
        assert!(bytes == pattern(size, size));
    }
    assert_eq!(endpoint.probe(1, 2, Duration::from_millis(5))?, None);
    endpoint.barrier()
}

fn a_cancelled_receive_takes_no_message(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    if job.rank() == 1 {
        await_signal("cancelled");
        return endpoint.send(0, 1, &[6u8])?.wait();
    }
    let (first, second) = (job.array::<u8>(1)?, job.array::<u8>(1)?);
    // The scope would wait for ever for a receive that is still posted.
    let kept = endpoint.scope(|endpoint| {
        let request = endpoint.receive(None, 1, &first)?.request();
        endpoint.cancel(request)
    })?;
    let request = endpoint.receive(1, 1, &second)?.request();
    signal("cancelled");
    assert!(endpoint.test(&request, LONG));
    assert_eq!((kept, endpoint.cancel(request)?.map(|envelope| envelope.bytes)), (None, Some(1)));
    assert_eq!((first.get(0), second.get(0)), (0, 6));
    Ok(())
}

fn a_cancel_that_races_with_a_message_loses_none(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let message = |index: usize| pattern(index, [8, 9000][index % 2]);
    if job.rank() == 1 {
        return (0..60).try_for_each(|index| endpoint.send(0, 0, &message(index))?.wait());
    }
    let (array, start) = (job.array::<u8>(9000)?, Instant::now());
    for index in 0..60 {
        let envelope = loop {
            assert!(start.elapsed() < LONG);
            let request = endpoint.receive(1, 0, &array)?.request();
            endpoint.test(&request, Duration::from_micros(fastrand::u64(..20)));
            if let Some(envelope) = endpoint.cancel(request)? {
                break envelope;
            }
        };
        assert!(array.to_vec()[..envelope.bytes] == message(index));
    }
    Ok(())
}
