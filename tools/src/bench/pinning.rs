//! Keeps the thread that does a side's work on the CPU that `--cpus` names.

use anyhow::{Result, anyhow};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, gettid};

pub(super) struct Pinning {
    chosen: CpuSet,
    before: CpuSet,
}

impl Pinning {
    /// Pins the calling thread. The soft NIC's progress thread has started by now, and so is not
    /// pinned.
    pub(super) fn new(cpu: usize) -> Result<Self> {
        let (mut chosen, before) = (CpuSet::new(), sched_getaffinity(gettid())?);
        chosen.set(cpu).and_then(|()| sched_setaffinity(gettid(), &chosen)).map_err(|_| {
            anyhow!("cannot run on CPU {cpu}; `taskset -cp $$` lists the CPUs that --cpus can name")
        })?;
        Ok(Self { chosen, before })
    }

    /// Gives the chosen CPU to the progress thread if this side only `sleeps`, and otherwise unpins
    /// that thread. An unpinned progress thread would tend to wake on the other side's CPU.
    pub(super) fn pin_progress_thread(&self, sleeps: bool) -> Result<()> {
        for thread in std::fs::read_dir("/proc/self/task")? {
            let thread = Pid::from_raw(thread?.file_name().to_string_lossy().parse()?);
            if thread != gettid() {
                sched_setaffinity(thread, if sleeps { &self.chosen } else { &self.before })?;
            }
        }
        Ok(())
    }
}
