//! The collective calls among all ranks of the job.

use super::Collectives;
use crate::{Element, Endpoint, Op, Result, Source};

impl Endpoint {
    #[inline(always)]
    fn among_all(&mut self) -> Collectives<'_> {
        Collectives { endpoint: self, group: None }
    }

    /// Returns when every rank has entered the barrier. A barrier completes no other operation: use
    /// [`fence`](Self::fence) for that.
    ///
    /// [`put`](Self::put) has an example.
    pub fn barrier(&mut self) -> Result<()> {
        self.among_all().barrier()
    }

    /// Copies the `data` of `root` to the `data` of every rank.
    ///
    /// ```
    #[doc = include_str!("../../doc_setup/two_ranks.rs.in")]
    /// let mut data = if rank == 0 { [1u32, 2] } else { [0, 0] };
    /// endpoint.broadcast(0, &mut data)?;
    /// assert_eq!(data, [1, 2]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn broadcast<T: Element>(&mut self, root: usize, data: &mut [T]) -> Result<()> {
        self.among_all().broadcast(root, data)
    }

    /// Copies the `from` of each rank to that rank's block of the root's `into`. The other ranks'
    /// `into` is not used, and may be empty.
    ///
    /// ```
    #[doc = include_str!("../../doc_setup/two_ranks.rs.in")]
    /// let mut all = [0u32; 2];
    /// endpoint.gather(0, &[10 + rank as u32], &mut all)?;
    /// if rank == 0 {
    ///     assert_eq!(all, [10, 11]);
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn gather<T: Element>(
        &mut self,
        root: usize,
        from: impl Source<T>,
        into: &mut [T],
    ) -> Result<()> {
        self.among_all().gather(root, from, into)
    }

    /// Copies each rank's block of the root's `from` to that rank's `into`. The other ranks' `from`
    /// is not used, and may be empty.
    ///
    /// ```
    #[doc = include_str!("../../doc_setup/two_ranks.rs.in")]
    /// let mut block = [0u32; 2];
    /// endpoint.scatter(0, &[1, 2, 3, 4], &mut block)?;
    /// assert_eq!(block, [[1, 2], [3, 4]][rank]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn scatter<T: Element>(
        &mut self,
        root: usize,
        from: impl Source<T>,
        into: &mut [T],
    ) -> Result<()> {
        self.among_all().scatter(root, from, into)
    }

    /// Copies the `from` of each rank to that rank's block of every rank's `into`.
    ///
    /// ```
    /// use ferroce_fabric::{Job, Result};
    ///
    /// Job::builder().run(3, |job| -> Result<()> {
    ///     let mut squares = [0; 3];
    ///     job.endpoint(0)?.allgather(&[job.rank().pow(2) as u32], &mut squares)?;
    ///     assert_eq!(squares, [0, 1, 4]);
    ///     Ok(())
    /// }).unwrap();
    /// ```
    pub fn allgather<T: Element>(&mut self, from: impl Source<T>, into: &mut [T]) -> Result<()> {
        self.among_all().allgather(from, into)
    }

    /// Copies block `j` of rank `i`'s `from` to block `i` of rank `j`'s `into`. All blocks have one
    /// length.
    ///
    /// ```
    #[doc = include_str!("../../doc_setup/two_ranks.rs.in")]
    /// let (from, mut into) = ([[1u32, 2], [3, 4]][rank], [0; 2]);
    /// endpoint.all_to_all(&from, &mut into)?;
    /// assert_eq!(into, [[1, 3], [2, 4]][rank]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn all_to_all<T: Element>(&mut self, from: impl Source<T>, into: &mut [T]) -> Result<()> {
        self.among_all().all_to_all(from, into)
    }

    /// As [`all_to_all`](Self::all_to_all), with the length of each rank's block in `send_counts` and
    /// `receive_counts`. The blocks have no gaps between them. Rank `i`'s `send_counts[j]` must equal
    /// rank `j`'s `receive_counts[i]`; an `all_to_all` of the send counts gives the receive counts.
    ///
    /// ```
    #[doc = include_str!("../../doc_setup/two_ranks.rs.in")]
    /// // Each rank sends one element to rank 0, and two elements to rank 1.
    /// let from = [[1u32, 2, 3], [4, 5, 6]][rank];
    /// let mut into = vec![0; 2 * (rank + 1)];
    /// endpoint.all_to_all_varying(&from, &[1, 2], &mut into, &[rank + 1; 2])?;
    /// assert_eq!(into, if rank == 0 { vec![1, 4] } else { vec![2, 3, 5, 6] });
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn all_to_all_varying<T: Element>(
        &mut self,
        from: impl Source<T>,
        send_counts: &[usize],
        into: &mut [T],
        receive_counts: &[usize],
    ) -> Result<()> {
        self.among_all().all_to_all_varying(from, send_counts, into, receive_counts)
    }

    /// Combines the `data` of all ranks, element by element, into the `data` of `root`. The other
    /// ranks' `data` is unchanged.
    ///
    /// ```
    #[doc = include_str!("../../doc_setup/two_ranks.rs.in")]
    /// let mut data = [[1u32, 9], [5, 2]][rank];
    /// endpoint.reduce(0, &mut data, Op::Max)?;
    /// assert_eq!(data, [[5, 9], [5, 2]][rank]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn reduce<T: Element>(&mut self, root: usize, data: &mut [T], op: Op) -> Result<()> {
        self.among_all().reduce(root, data, op)
    }

    /// Combines the `data` of all ranks, element by element. Every rank gets the same bits.
    ///
    /// ```
    #[doc = include_str!("../../doc_setup/two_ranks.rs.in")]
    /// let mut sums = [1.0, rank as f64];
    /// endpoint.allreduce(&mut sums, Op::Sum)?;
    /// assert_eq!(sums, [2.0, 1.0]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        self.among_all().allreduce(data, op)
    }
}
