//! Runs handshakes on threads of their own. A handshake can block for seconds on a device that is down,
//! and must not hold up the rails that work.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;

const THREADS: usize = 64;

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Handshakes(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Task>,
    threads: usize,
}

impl Handshakes {
    pub(super) fn run(&self, task: impl FnOnce() + Send + 'static) {
        let mut queue = self.0.lock().unwrap();
        queue.waiting.push_back(Box::new(task));
        if queue.threads < THREADS {
            queue.threads += 1;
            drop(queue);
            let shared = self.0.clone();
            // A process that can start no thread gets its handshakes done on the engine's thread.
            if thread::Builder::new()
                .name("ferroce-dial".into())
                .spawn(move || work(&shared))
                .is_err()
            {
                work(&self.0);
            }
        }
    }
}

fn work(queue: &Mutex<Queue>) {
    let next = || {
        let mut queue = queue.lock().unwrap();
        let task = queue.waiting.pop_front();
        queue.threads -= usize::from(task.is_none());
        task
    };
    std::iter::from_fn(next).for_each(|task| task());
}
