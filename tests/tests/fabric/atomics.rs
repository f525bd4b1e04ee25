//! Accumulates, and what is atomic against them.

use crate::harness::{await_signal, cases, is_signalled, resident_bytes, signal};
use ferroce_fabric::{Element, Endpoint, Job, Op, Progress, Result};
use std::thread;

cases! {
    every_operation_on_every_type_agrees_with_a_plain_loop: 2;
    a_number_goes_before_nan: 1;
    a_large_fetch_gives_the_old_values: 2;
    no_update_is_lost_among_ranks_threads_and_kinds: 3, |job| job.endpoints(2);
    no_update_is_lost_between_short_and_long_accumulates: 3;
    a_flood_takes_no_memory_at_the_target: 5, |job| job.progress(Progress::Manual);
}

type Rule<T> = (Op, fn(T, T) -> T);

fn agree<T: Element, const LEN: usize>(
    job: &Job,
    endpoint: &mut Endpoint,
    value: fn(i64) -> T,
    rules: &[Rule<T>],
) -> Result<()> {
    let window = endpoint.window::<T>(LEN + 2)?;
    let mut random = fastrand::Rng::with_seed(job.rank() as u64);
    let mut fresh = || Vec::from_iter((0..LEN).map(|_| value(random.i64(..))));
    let (at, general): (_, [Rule<T>; 2]) =
        (window.at(1 - job.rank(), 1), [(Op::Replace, |_, b| b), (Op::Keep, |a, _| a)]);
    for &(op, rule) in rules.iter().chain(&general) {
        let (start, operands, mut old, mut end) = (fresh(), fresh(), fresh(), fresh());
        endpoint.accumulate(&start, at, Op::Replace)?;
        endpoint.accumulate(&operands, at, op)?;
        endpoint.get_accumulate(&operands, at, op, &mut old)?;
        endpoint.get(at, &mut end)?;
        let apply =
            |values: &[T]| Vec::from_iter(values.iter().zip(&operands).map(|(a, b)| rule(*a, *b)));
        assert_eq!((&old, end), (&apply(&start), apply(&old)), "{op:?}");
    }
    let (a, b, at) = (value(1 << 60 | 1), value(2 << 60 | 2), window.at(1 - job.rank(), LEN));
    endpoint.fetch_and_op(a, at, Op::Replace)?;
    assert_eq!(endpoint.compare_and_swap(at, b, b)?.wait()?, a);
    assert_eq!(endpoint.compare_and_swap(at, a, b)?.wait()?, a);
    assert_eq!(endpoint.fetch_and_op(a, at, Op::Keep)?.wait()?, b);
    endpoint.fence(&window)?;
    assert_eq!([0, LEN + 1].map(|index| window.local().get(index)), [T::default(); 2]);
    Ok(())
}

fn every_operation_on_every_type_agrees_with_a_plain_loop(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    // The long range starts unaligned for SIMD, and ends with less than one whole vector of each width.
    // The short range is applied by the origin, if the window is mapped.
    agree_on_every_type::<317>(job, endpoint)?;
    agree_on_every_type::<5>(job, endpoint)
}

fn agree_on_every_type<const LEN: usize>(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    macro_rules! integers {
        ($($type:ty),*) => {$(
            agree::<$type, LEN>(job, endpoint, |bits| bits as _, &[
                (Op::Sum, <$type>::wrapping_add), (Op::Product, <$type>::wrapping_mul),
                (Op::Min, Ord::min), (Op::Max, Ord::max),
                (Op::And, |a, b| a & b), (Op::Or, |a, b| a | b), (Op::Xor, |a, b| a ^ b),
            ])?;
        )*};
    }
    macro_rules! floats {
        ($($type:ty),*) => {$(
            agree::<$type, LEN>(job, endpoint, |bits| bits as $type / 1e18, &[
                (Op::Sum, |a, b| a + b), (Op::Product, |a, b| a * b),
                (Op::Min, <$type>::min), (Op::Max, <$type>::max),
            ])?;
        )*};
    }
    integers!(u8, i8, u16, i16, u32, i32, u64, i64);
    floats!(f32, f64);
    Ok(())
}

fn a_number_goes_before_nan(_: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window::<f64>(3)?;
    for op in [Op::Min, Op::Max] {
        window.local().write(0, &[f64::NAN, 2.0, f64::NAN]);
        endpoint.accumulate(&[1.0, f64::NAN, 3.0], window.at(0, 0), op)?.wait()?;
        assert_eq!(window.local().to_vec(), [1.0, 2.0, 3.0]);
    }
    Ok(())
}

fn a_large_fetch_gives_the_old_values(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    const LEN: usize = 50_001;
    let (window, old, values) =
        (endpoint.window::<u64>(LEN)?, job.array(LEN)?, Vec::from_iter(0..LEN as u64));
    let at = window.at(1 - job.rank(), 0);
    endpoint.accumulate(&values, at, Op::Sum)?;
    endpoint.get_accumulate(&values, at, Op::Sum, &old)?;
    endpoint.fence(&window)?;
    assert!(old.to_vec() == values);
    assert!(window.local().to_vec().into_iter().eq(values.iter().map(|value| 2 * value)));
    Ok(())
}

fn no_update_is_lost_among_ranks_threads_and_kinds(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    const ROUNDS: u32 = 25;
    let window = endpoint.window::<u32>(100)?;
    let work = |endpoint: &mut Endpoint| {
        for _ in 0..ROUNDS {
            endpoint.accumulate(&[1; 100], window.at(0, 0), Op::Sum)?;
            let mut seen = endpoint.fetch_and_op(1, window.at(0, 50), Op::Sum)?.wait()?;
            while let found = endpoint.compare_and_swap(window.at(0, 50), seen, seen + 1)?.wait()?
                && found != seen
            {
                seen = found;
            }
        }
        endpoint.fence(&window)
    };
    thread::scope(|scope| {
        scope.spawn(|| work(&mut job.endpoint(1).unwrap()).unwrap());
        work(endpoint)
    })?;
    let expected = (0..100).map(|index| 6 * ROUNDS * if index == 50 { 3 } else { 1 });
    assert!(job.rank() != 0 || window.local().to_vec().into_iter().eq(expected));
    Ok(())
}

/// Rank 1 adds to single elements for as long as rank 2 adds to all of them, in each of the three ways.
fn no_update_is_lost_between_short_and_long_accumulates(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    const LEN: usize = 1 << 14;
    const ROUNDS: u64 = 10;
    let (window, array, ones) = (endpoint.window::<u64>(LEN)?, job.array(LEN)?, vec![1; LEN]);
    let (at, mut singles) = (window.at(0, 0), [0]);
    array.write(0, &ones);
    for _ in 0..if job.rank() == 2 { ROUNDS } else { 0 } {
        endpoint.accumulate(&array, at, Op::Sum)?;
        endpoint.accumulate(&ones, at, Op::Sum)?;
        (0..20).try_for_each(|_| endpoint.accumulate(&ones[..64], at, Op::Sum).map(drop))?;
        endpoint.flush(&window, 0)?;
    }
    signal(&format!("added-{}", job.rank()));
    while job.rank() == 1 && !is_signalled("added-2") {
        (0..64).try_for_each(|index| {
            endpoint.accumulate(&[1], window.at(0, index), Op::Sum).map(drop)
        })?;
        singles[0] += 1;
    }
    endpoint.fence(&window)?;
    endpoint.broadcast(1, &mut singles)?;
    let expected =
        (0..LEN).map(|index| 2 * ROUNDS + if index < 64 { 20 * ROUNDS + singles[0] } else { 0 });
    assert!(job.rank() != 0 || window.local().to_vec().into_iter().eq(expected));
    Ok(())
}

fn a_flood_takes_no_memory_at_the_target(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    const LEN: usize = 1 << 15;
    let (window, ones) = (endpoint.window::<u64>(LEN)?, vec![1; LEN]);
    let (array, mut before) = (job.array(LEN)?, 0);
    array.write(0, &ones);
    // The first round touches all of the links' buffers. The second round sends 12 MiB.
    for rounds in [2, 12] {
        before = resident_bytes();
        if job.rank() == 0 {
            // The senders get as far ahead as they can.
            await_signal(&format!("flooding-{rounds}"));
        } else {
            signal(&format!("flooding-{rounds}"));
            for _ in 0..rounds / 2 {
                endpoint.accumulate(&ones, window.at(0, 0), Op::Sum)?;
                endpoint.accumulate(&array, window.at(0, 0), Op::Sum)?;
            }
        }
        endpoint.fence(&window)?;
    }
    if job.rank() == 0 {
        assert!(resident_bytes() < before + (4 << 20));
        assert!(window.local().to_vec() == [4 * 14; LEN]);
    }
    Ok(())
}
