//! What a process holds of the system's.

use crate::PATIENCE;
use std::time::{Duration, Instant};
use std::{fs, thread};

/// Its descriptors, threads and mappings.
#[derive(Debug, PartialEq, Eq)]
pub struct Inventory {
    /// What each is of.
    pub descriptors: Vec<String>,
    threads: usize,
    /// Beside the heap and the stack, which need not shrink.
    mapped_bytes: u64,
}

impl Inventory {
    /// A process must start with this, or its C library keeps mappings for later threads.
    pub const VARIABLE: (&str, &str) =
        ("GLIBC_TUNABLES", "glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0");

    /// This process's, now.
    pub fn take() -> Self {
        let list = |folder| fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path());
        let size = |line: &str| {
            let mut ends = line.split([' ', '-']).map(|end| u64::from_str_radix(end, 16).unwrap());
            ends.next().unwrap().abs_diff(ends.next().unwrap())
        };
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let maps =
            maps.lines().filter(|line| !line.ends_with("[heap]") && !line.ends_with("[stack]"));
        let files = list("/proc/self/fd").flat_map(fs::read_link);
        Self {
            descriptors: files.map(|file| file.display().to_string()).collect(),
            threads: list("/proc/self/task").count(),
            mapped_bytes: maps.map(size).sum(),
        }
    }

    /// Its own, and those of its peers.
    pub fn memory_files(&self) -> usize {
        self.descriptors.iter().filter(|file| file.starts_with("/memfd:")).count()
    }

    /// Waits until this process's is as it should be. Threads take a moment to end.
    pub fn await_until(is_right: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        loop {
            // The C library frees the stack of a detached thread when the next one ends.
            thread::spawn(|| ()).join().unwrap();
            let now = Self::take();
            if is_right(&now) {
                return;
            }
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            assert!(start.elapsed() < PATIENCE, "{now:?}\n{maps}");
            thread::sleep(Duration::from_millis(10));
        }
    }
}
