//! Runs each collective, and compares its result with one that is computed serially.

use ferroce_fabric::{Collectives, Group, Op, Result};
use std::sync::LazyLock;

const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// The elements that the member at `from` has for the member at `to`. They are cut from one table, since
/// tests are not optimised. Each block of each call starts elsewhere.
fn block(call: usize, from: usize, to: usize, len: usize) -> Vec<u64> {
    static TABLE: LazyLock<Vec<u64>> =
        LazyLock::new(|| (0..70_000).map(|index| STEP.wrapping_mul(index)).collect());
    TABLE[(call * 17 + from) * 17 + to..][..len].to_vec()
}

/// One member's view of a round of calls, with blocks of `len` elements. `root` is a position.
#[derive(Clone, Copy, Debug)]
struct Round<'a> {
    group: &'a Group,
    root: usize,
    len: usize,
}

impl Round<'_> {
    fn check(self, name: &str, found: Vec<u64>, expected: Vec<u64>) {
        assert!(found == expected, "{name} at {:?} in {self:?}", self.group.position());
    }

    /// One part for each member, in order.
    fn joined(self, part: impl Fn(usize) -> Vec<u64>) -> Vec<u64> {
        Vec::from_iter((0..self.group.size()).map(part)).concat()
    }

    /// The length of a broadcast or a reduction, which the members cannot share equally.
    fn total(self) -> usize {
        self.group.size() * self.len + self.len % 3
    }

    /// The elements of a block rise by `STEP`, so those of the sum rise by `STEP` for each member.
    fn sum(self, call: usize) -> Vec<u64> {
        let size = self.group.size();
        let first =
            (0..size).map(|from| block(call, from, self.root, 1)[0]).fold(0, u64::wrapping_add);
        let element = |index| first.wrapping_add(STEP.wrapping_mul((size * index) as u64));
        (0..self.total()).map(element).collect()
    }

    fn with_a_root(self, among: &mut Collectives<'_>) -> Result<()> {
        let (Self { group, root, len }, total) = (self, self.total());
        let (own, root_rank) = (group.position().unwrap(), group.ranks()[root]);
        let at_root = |values: Vec<u64>| if own == root { values } else { Vec::new() };

        let mut all = at_root(vec![0; group.size() * len]);
        among.gather(root_rank, &block(1, own, root, len), &mut all)?;
        self.check("gather", all, at_root(self.joined(|from| block(1, from, root, len))));

        let mut one = vec![0; len];
        among.scatter(root_rank, &at_root(self.joined(|to| block(2, root, to, len))), &mut one)?;
        self.check("scatter", one, block(2, root, own, len));

        let mut data = if own == root { block(3, root, 0, total) } else { vec![0; total] };
        among.broadcast(root_rank, &mut data)?;
        self.check("broadcast", data, block(3, root, 0, total));

        let mut data = block(4, own, root, total);
        among.reduce(root_rank, &mut data, Op::Sum)?;
        self.check(
            "reduce",
            data,
            if own == root { self.sum(4) } else { block(4, own, root, total) },
        );
        Ok(())
    }

    fn among_all(self, among: &mut Collectives<'_>) -> Result<()> {
        let Self { group, root, len } = self;
        let (own, size) = (group.position().unwrap(), group.size());

        let mut all = vec![0; size * len];
        among.allgather(&block(5, own, root, len), &mut all)?;
        self.check("allgather", all, self.joined(|from| block(5, from, root, len)));

        let mut all = vec![0; size * len];
        among.all_to_all(&self.joined(|to| block(6, own, to, len)), &mut all)?;
        self.check("all_to_all", all, self.joined(|from| block(6, from, own, len)));

        // Some of these blocks are empty.
        let count = |from: usize, to: usize| (from * 5 + to * 3 + root) % 4 * len.div_ceil(2);
        let sent = Vec::from_iter((0..size).map(|to| count(own, to)));
        let received = Vec::from_iter((0..size).map(|from| count(from, own)));
        let mut all = vec![0; received.iter().sum()];
        let from = self.joined(|to| block(7, own, to, sent[to]));
        among.all_to_all_varying(&from, &sent, &mut all, &received)?;
        self.check(
            "all_to_all_varying",
            all,
            self.joined(|from| block(7, from, own, received[from])),
        );

        let mut data = block(8, own, root, self.total());
        among.allreduce(&mut data, Op::Sum)?;
        self.check("allreduce", data, self.sum(8));
        Ok(())
    }
}

/// Makes each call once, with blocks of `len` elements. `root` is a position in the group.
pub(crate) fn check_all(
    among: &mut Collectives<'_>,
    group: &Group,
    root: usize,
    len: usize,
) -> Result<()> {
    let round = Round { group, root, len };
    round.with_a_root(among).and_then(|()| round.among_all(among))
}

/// Small blocks with every root, and then small and large blocks in each call. Up to 8 members also
/// take the lengths between: empty, beyond Bruck's all-to-all, and beyond an eager message.
pub(crate) fn check_every_algorithm(among: &mut Collectives<'_>, group: &Group) -> Result<()> {
    let size = group.size();
    (0..size).try_for_each(|root| Round { group, root, len: 1 + root % 3 }.with_a_root(among))?;
    let lengths = [2, 4097, 0, 33, 1025].into_iter().take(if size <= 8 { 5 } else { 2 });
    (1..)
        .zip(lengths)
        .try_for_each(|(turn, len)| check_all(among, group, turn * size / 3 % size, len))
}
