//! What the checker finds, in words and as JSON.

use ferroce_driver::QpNumber;
use miniserde::Serialize;
use std::fmt;
use std::str::FromStr;

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident, $name:literal, $is_error:expr, $remedy:literal;)*) => {
        /// A kind of bug. Its `Display` is the name by which it is suppressed.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum FindingKind {
            $($(#[$doc])* $kind,)*
        }

        impl FindingKind {
            const ALL: &[Self] = &[$(Self::$kind),*];

            fn row(self) -> (&'static str, bool, &'static str) {
                match self {
                    $(Self::$kind => ($name, $is_error, $remedy),)*
                }
            }
        }
    };
}

const ERROR: bool = true;
const ADVICE: bool = false;

kinds! {
    /// The source of a request has changed before the program could know that the source was free.
    SourceChanged, "source-changed", ERROR,
        "leave the buffer alone until you have polled this request's completion, or a later completion of the \
         same send queue. Or send it inline";
    /// The buffer of a receive, a read or an atomic has changed before the request completed.
    SinkChanged, "sink-changed", ERROR,
        "prepare the buffer before the post, and leave it alone until you have polled the request's completion";
    /// Two requests in flight use the same local memory, and the result depends on their timing.
    Overlap, "overlap", ERROR,
        "give each request memory of its own, or poll the first request's completion before you post the second";
    /// A request depends on an earlier read or atomic, and does not wait for it.
    MissingFence, "missing-fence", ERROR,
        "set IBV_SEND_FENCE (`.fence()`) on the later request, or poll the earlier request's completion first. A \
         fence does not help inline data, which is copied during the post";
    /// A request's memory was deregistered while the request was in flight.
    DeregisteredInFlight, "deregistered-in-flight", ERROR,
        "poll the request's completion first. To give up on a request, move its queue pair to the error state";
    /// A request's memory was freed or unmapped while the request was in flight.
    FreedInFlight, "freed-in-flight", ERROR,
        "poll the request's completion first. To give up on a request, as after a timeout, move its queue pair \
         to the error state";
    /// A key was used after its memory had been unmapped.
    StaleKey, "stale-key", ERROR,
        "deregister memory before you free or unmap it, and register the new memory even if its address is the \
         same. An adapter would go on using the old pages";
    /// A request has a flag that makes no sense for its opcode or its queue pair.
    BadFlags, "bad-flags", ERROR, "leave the flag out. Adapters differ in what they do with it";
    /// A queue pair has an attribute that adapters refuse, or that does not fit its peer's.
    BadAttribute, "bad-attribute", ERROR,
        "take the attributes from ibv_query_device and ibv_query_port, and have both sides agree on them";
    /// A C program names a peer by LID alone, which RoCE adapters refuse.
    NoGid, "no-gid", ERROR,
        "set is_global, dgid and sgid_index, as `-g 0` or `-x 0` makes many programs do. Suppress this report for \
         a program that is only for InfiniBand";
    /// A thread sleeps on a completion channel, and no event will come for the completions that wait.
    MissedNotification, "missed-notification", ERROR,
        "after each ibv_req_notify_cq (`cq.arm`), poll until the queue is empty, and only then wait";
    /// Is never reported. Suppressing it keeps a send's completion ahead of the peer's answer.
    AnswerFirst, "answer-first", ADVICE, "expect the two completions in either order";
    /// Advice: completions wait in an armed queue, and no event will come for them.
    UnpolledAfterArming, "unpolled-after-arming", ADVICE,
        "if the program waits for the channel now, poll until the queue is empty after each arming";
    /// Advice: a completion queue has fewer entries than its queue pairs could fill.
    CqTooSmall, "cq-too-small", ADVICE,
        "give the completion queue an entry for every slot of those queues. A queue pair that fails completes its unsignaled \
         requests too";
    /// Advice: a request was discarded before the device had started it.
    NeverSent, "never-sent", ADVICE, "if the peer needs the request, poll its completion first";
    /// Advice: objects were left when the process ended.
    LeftAtExit, "left-at-exit", ADVICE, "destroy the objects, if the leak is not intended";
}

impl FindingKind {
    /// Whether a finding of this kind is an error, and not advice.
    pub fn is_error(self) -> bool {
        self.row().1
    }

    /// What to do about a finding of this kind.
    pub fn remedy(self) -> &'static str {
        self.row().2
    }

    fn severity(self) -> &'static str {
        if self.is_error() { "error" } else { "advice" }
    }
}

impl fmt::Display for FindingKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.row().0)
    }
}

impl FromStr for FindingKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        Self::ALL.iter().copied().find(|kind| kind.row().0 == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|kind| kind.row().0).collect();
            format!("no finding is named {text:?}; the names are {}", names.join(", "))
        })
    }
}

/// One bug, or one piece of advice. Its `Display` is the whole report.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of bug.
    pub kind: FindingKind,
    /// What has happened, in words.
    pub message: String,
    /// The queue pair, if the finding is about one.
    pub qp: Option<QpNumber>,
    /// The request's `wr_id`, if the finding is about a request. The safe API chooses its own `wr_id`s.
    pub wr_id: Option<u64>,
    /// The calls that are involved. Each has a title, and its frames from the innermost on.
    pub backtraces: Vec<(&'static str, Vec<String>)>,
    /// The seed that repeats the schedule.
    pub seed: u64,
}

#[derive(Serialize)]
struct Line<'a> {
    kind: &'a str,
    severity: &'a str,
    pid: u32,
    seed: u64,
    qp: Option<u32>,
    wr_id: Option<u64>,
    message: &'a str,
    remedy: &'a str,
    backtraces: Vec<Backtrace<'a>>,
}

#[derive(Serialize)]
struct Backtrace<'a> {
    title: &'a str,
    frames: &'a Vec<String>,
}

impl Finding {
    pub(super) fn to_json(&self) -> String {
        miniserde::json::to_string(&Line {
            kind: self.kind.row().0,
            severity: self.kind.severity(),
            pid: std::process::id(),
            seed: self.seed,
            qp: self.qp.map(|qp| qp.0),
            wr_id: self.wr_id,
            message: &self.message,
            remedy: self.kind.remedy(),
            backtraces: self
                .backtraces
                .iter()
                .map(|(title, frames)| Backtrace { title, frames })
                .collect(),
        })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} [{}]: {}", self.kind.severity(), self.kind, self.message)?;
        for (title, frames) in &self.backtraces {
            writeln!(f, "  {title}:")?;
            frames.iter().try_for_each(|frame| writeln!(f, "    {frame}"))?;
        }
        write!(f, "  Remedy: {}", self.kind.remedy())?;
        if self.kind.is_error() {
            write!(f, "\n  To repeat the schedule, use --seed {0} or FERROCE_SEED={0}", self.seed)?;
        }
        Ok(())
    }
}
