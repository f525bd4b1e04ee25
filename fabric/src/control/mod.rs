//! The keeper: a thread and a UD queue pair in each rank, for making connections and finding
//! failures. It sleeps between beats, runs in every mode of progress, and moves no data.

mod liveness;
mod note;
mod roster;

pub(crate) use note::{Hello, Note, Why};
pub(crate) use roster::{Member, Roster};

use crate::Result;
use crate::engine::Mail;
use crate::station::Station;
use ferroce::{
    CompletionQueue, Destination, GRH_BYTES, ProtectionDomain, QpAddress, QpAttributes, QpState,
    QueuePair, Request, Transport,
};
use liveness::{BEATS, Liveness};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

const DEPTH: u32 = 128;
const RECEIVE: u64 = 1;

/// The queue pair for notes, before the job is known.
pub(crate) struct Post {
    qp: QueuePair,
    cq: CompletionQueue,
}

impl Post {
    pub(crate) fn open(pd: &ProtectionDomain) -> Result<Self> {
        let cq = pd.device().completion_queue(2 * DEPTH)?;
        // The random key keeps out what was meant for an earlier owner of the number.
        let qp = pd.queue_pair(&cq).transport(Transport::Ud).qkey(fastrand::u32(1..1 << 31));
        let mut qp = qp.send_depth(DEPTH).receive_depth(DEPTH).build()?;
        let size = GRH_BYTES + Note::BYTES;
        for buffer in pd.buffer(DEPTH as usize * size)?.into_chunks(size) {
            qp.receive(RECEIVE, buffer).map_err(ferroce::Error::from)?;
        }
        Ok(Self { qp, cq })
    }

    pub(crate) fn address(&self) -> QpAddress {
        self.qp.address()
    }

    pub(crate) fn join(self, roster: Arc<Roster>) -> (Arc<Control>, CompletionQueue) {
        let liveness = Liveness::new(roster.rank, roster.size());
        let desk = Desk { qp: self.qp, destinations: HashMap::new(), liveness, is_closed: false };
        (Arc::new(Control { roster, desk: Mutex::new(desk) }), self.cq)
    }
}

pub(crate) struct Control {
    pub(crate) roster: Arc<Roster>,
    /// This lock is a leaf. Endpoints take it only to connect, and when a connection breaks.
    desk: Mutex<Desk>,
}

struct Desk {
    qp: QueuePair,
    destinations: HashMap<usize, Destination>,
    liveness: Liveness,
    is_closed: bool,
}

impl Desk {
    /// Posts as many notes as there is room for. One that cannot be sent is as one that is lost.
    fn flush(&mut self, roster: &Roster) {
        while self.qp.send_room() > 0
            && let Some((to, note)) = self.liveness.outbox.pop_front()
        {
            _ = self.send(roster, to, note);
        }
    }

    fn send(&mut self, roster: &Roster, to: usize, note: Note) -> ferroce::Result<()> {
        let destination = match self.destinations.entry(to) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(roster.pd.destination(&roster.members[to].address)?),
        };
        Ok(self.qp.post(Request::send(&note.encode(roster.rank)[..]).to(destination))?)
    }
}

impl Control {
    fn with<R>(&self, work: impl FnOnce(&mut Desk) -> R) -> R {
        let mut desk = self.desk.lock().unwrap();
        let result = work(&mut desk);
        desk.flush(&self.roster);
        result
    }

    pub(crate) fn greet(&self, rank: usize, hello: Hello) {
        self.with(|desk| desk.liveness.outbox.push_back((rank, Note::Hello(hello))));
    }

    pub(crate) fn accuse(&self, rank: usize, why: Why) {
        self.with(|desk| desk.liveness.accuse(rank, why));
    }

    pub(crate) fn failed(&self) -> Vec<usize> {
        self.with(|desk| desk.liveness.failed())
    }

    /// Tells the others that this rank leaves, and gives that a moment to get out.
    pub(crate) fn leave(&self) {
        self.with(|desk| desk.liveness.leave());
        for _ in 0..100 {
            if self.with(|desk| desk.qp.send_room() == desk.qp.capacity().send_depth) {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Makes `keep` return: the flush of the receives wakes it.
    pub(crate) fn close(&self) {
        self.with(|desk| {
            desk.is_closed = true;
            _ = desk.qp.modify(&QpAttributes::to(QpState::Error));
        });
    }

    /// The keeper's thread.
    pub(crate) fn keep(&self, mut cq: CompletionQueue, stations: &[Arc<Station>]) {
        let mut next_beat = Instant::now();
        while !self.with(|desk| desk.is_closed) {
            if let Err(error) = self.take_notes(&mut cq, next_beat, stations) {
                // The others will find this rank silent.
                return stations
                    .iter()
                    .for_each(|station| station.deliver(Mail::End(error.clone())));
            }
            if Instant::now() >= next_beat {
                self.with(|desk| desk.liveness.beat());
                next_beat = Instant::now() + self.roster.patience / BEATS;
            }
            for (rank, why) in self.with(|desk| std::mem::take(&mut desk.liveness.news)) {
                stations.iter().for_each(|station| station.deliver(Mail::Failed(rank, why)));
            }
        }
    }

    fn take_notes(
        &self,
        cq: &mut CompletionQueue,
        until: Instant,
        stations: &[Arc<Station>],
    ) -> Result<()> {
        for completion in cq.wait(until.saturating_duration_since(Instant::now()))? {
            if completion.tag() != RECEIVE {
                continue;
            }
            if let Err(error) = completion.check() {
                return if self.with(|desk| desk.is_closed) { Ok(()) } else { Err(error.into()) };
            }
            let note = Note::decode(completion.data(), self.roster.size());
            let mut buffer = completion.into_buffer().expect("it was received into one");
            buffer.set_len(buffer.capacity());
            self.with(|desk| desk.qp.receive(RECEIVE, buffer)).map_err(ferroce::Error::from)?;
            let Some((from, note)) = note else { continue };
            self.with(|desk| desk.liveness.hear(from, note));
            if let Note::Hello(hello) = note
                && let Some(station) = stations.get(usize::from(hello.to_endpoint))
            {
                station.deliver(Mail::Hello(from, hello));
            }
        }
        Ok(())
    }
}
