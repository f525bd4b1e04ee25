//! Runs each collective, and compares its result with one that is computed serially.

use ferroce_fabric::{Collectives, Group, Op, Result};

/// The elements that the member at `from` has for the member at `to`. Each element of each call differs.
fn block(call: usize, from: usize, to: usize, len: usize) -> Vec<u64> {
    let first = ((call * 31 + from) * 31 + to) as u64;
    (0..len as u64)
        .map(|index| first.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(index * 7))
        .collect()
}

/// Makes each call once, with blocks of `len` elements. `root` is a position in the group.
pub(crate) fn check_all(
    among: &mut Collectives<'_>,
    group: &Group,
    root: usize,
    len: usize,
) -> Result<()> {
    let (own, size, root_rank) = (group.position().unwrap(), group.size(), group.ranks()[root]);
    let joined = |part: &dyn Fn(usize) -> Vec<u64>| Vec::from_iter((0..size).flat_map(part));
    let at_root = |values: Vec<u64>| if own == root { values } else { Vec::new() };
    let check = |name: &str, found: Vec<u64>, expected: Vec<u64>| {
        assert!(found == expected, "{name} at {own} of {group:?}: root {root}, {len} elements");
    };

    let mut all = at_root(vec![0; size * len]);
    among.gather(root_rank, &block(1, own, root, len), &mut all)?;
    check("gather", all, at_root(joined(&|from| block(1, from, root, len))));

    let mut one = vec![0; len];
    among.scatter(root_rank, &at_root(joined(&|to| block(2, root, to, len))), &mut one)?;
    check("scatter", one, block(2, root, own, len));

    let mut all = vec![0; size * len];
    among.allgather(&block(3, own, root, len), &mut all)?;
    check("allgather", all, joined(&|from| block(3, from, root, len)));

    let mut all = vec![0; size * len];
    among.all_to_all(&joined(&|to| block(4, own, to, len)), &mut all)?;
    check("all_to_all", all, joined(&|from| block(4, from, own, len)));

    // Some of these blocks are empty.
    let count = |from: usize, to: usize| (from * 5 + to * 3 + root) % 4 * len.div_ceil(2);
    let sent = Vec::from_iter((0..size).map(|to| count(own, to)));
    let received = Vec::from_iter((0..size).map(|from| count(from, own)));
    let mut all = vec![0; received.iter().sum()];
    let from = joined(&|to| block(5, own, to, sent[to]));
    among.all_to_all_varying(&from, &sent, &mut all, &received)?;
    check("all_to_all_varying", all, joined(&|from| block(5, from, own, received[from])));

    // The members' shares of this length are unequal.
    let total = size * len + len % 3;
    let mut data = if own == root { block(6, root, 0, total) } else { vec![0; total] };
    among.broadcast(root_rank, &mut data)?;
    check("broadcast", data, block(6, root, 0, total));

    // The elements of a block rise by 7, so those of the sum rise by 7 for each member.
    let sum = |call| {
        let firsts = (0..size).map(|from| block(call, from, root, 1)[0]);
        let first = firsts.fold(0, u64::wrapping_add);
        Vec::from_iter((0..total).map(|index| first.wrapping_add((7 * size * index) as u64)))
    };
    let mut data = block(7, own, root, total);
    among.reduce(root_rank, &mut data, Op::Sum)?;
    let unchanged = || block(7, own, root, total);
    check("reduce", data, if own == root { sum(7) } else { unchanged() });

    let mut data = block(8, own, root, total);
    among.allreduce(&mut data, Op::Sum)?;
    check("allreduce", data, sum(8));
    Ok(())
}

/// Small blocks with every root, and one root for each length at which some algorithm changes: empty,
/// beyond Bruck's all-to-all, beyond an eager message, and large.
pub(crate) fn check_every_algorithm(among: &mut Collectives<'_>, group: &Group) -> Result<()> {
    let size = group.size();
    (0..size).try_for_each(|root| check_all(among, group, root, 1 + root % 3))?;
    let mut roots =
        [size - 1, size / 2, size / 3, 2 * size / 3].into_iter().zip([0, 33, 1025, 4097]);
    roots.try_for_each(|(root, len)| check_all(among, group, root, len))
}
