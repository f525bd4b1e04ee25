//! Runs a job from joining to finishing, and picks the error that has caused the others.

use super::{JOIN, Job, JobBuilder};
use crate::launch::{self, Launcher, PmiServer};
use crate::{Error, Result};
use std::sync::Mutex;
use std::{panic, thread};

impl JobBuilder {
    /// Joins, calls `work`, and [finishes](Job::finish) if `work` succeeds. With no launcher, the
    /// job runs on `ranks` threads, each a rank of its own. Under a launcher, `ranks` is ignored.
    ///
    /// Returns the results of this process's ranks. If some fail, returns the first error that does
    /// not follow from another rank's failure.
    ///
    /// ```
    /// use ferroce_fabric::{Job, Result};
    ///
    /// let places = Job::builder().run(2, |job| -> Result<_> { Ok((job.rank(), job.size())) })?;
    /// assert_eq!(places, [(0, 2), (1, 2)]);
    /// # Ok::<(), ferroce_fabric::Error>(())
    /// ```
    pub fn run<T: Send, E: From<Error> + Send>(
        self,
        ranks: usize,
        work: impl Fn(&Job) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let launchers = match launch::find().map_err(|error| error.during(JOIN))? {
            Some(launcher) => vec![launcher],
            None => PmiServer::new(ranks)?.clients()?,
        };
        // Each error in the order of time, with whether it follows from another rank's. The order
        // alone does not tell: the other ranks may learn of a failure before the failed call returns.
        let errors = Mutex::new(Vec::new());
        let record = |is_following, error: E| errors.lock().unwrap().push((is_following, error));
        let rank = |launcher: Box<dyn Launcher>| {
            let (own, _) = launcher.place();
            let record_own = |error: Error| record(error.follows_another_rank(own), error.into());
            let mut job = Job::new(self.clone().resolve(), launcher).map_err(record_own).ok()?;
            let result =
                work(&job).map_err(|error| record(job.suffers_from_others(), error)).ok()?;
            job.finish_in_place().map_err(record_own).ok().map(|()| result)
        };
        let results = thread::scope(|scope| {
            let mut launchers = launchers.into_iter();
            let own = launchers.next().expect("a job has a rank");
            let others: Vec<_> = launchers.map(|launcher| scope.spawn(|| rank(launcher))).collect();
            let own = rank(own);
            let others = others
                .into_iter()
                .map(|other| other.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
            [own].into_iter().chain(others).flatten().collect()
        });
        let errors = errors.into_inner().unwrap().into_iter();
        errors.min_by_key(|(is_following, _)| *is_following).map_or(Ok(results), |(_, e)| Err(e))
    }
}

impl Job {
    /// Whether an error of this rank's program is likely to follow from another rank's. The program's
    /// error type is opaque, so this goes by the latest collective call, or else by the failed ranks.
    fn suffers_from_others(&self) -> bool {
        let failed = self.failed_ranks();
        let has_followed =
            self.workers.iter().filter_map(|worker| worker.has_followed.load()).min();
        !failed.contains(&self.rank()) && has_followed.unwrap_or(!failed.is_empty())
    }
}
