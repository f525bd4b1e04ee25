//! Failures on demand: events that happen to a device, and calls that fail.
//!
//! A failure has one of two scopes. What comes from the environment or from `ferroce inject` acts on the whole
//! process: on every opening of a device, also on later ones. What comes from an open device's handle acts on
//! that opening alone.
//!
//! | module | job |
//! | --- | --- |
//! | `command` | The message of `ferroce inject`, and its answer |
//! | `schedule` | The process's devices, and the failures that wait for their time or their call |
//! | `effects` | What each event does to an open device |
//! | `call` | The calls that can fail, and their errors |

mod call;
pub(crate) mod command;
mod effects;
pub(crate) mod schedule;

pub use call::VerbsCall;
pub(crate) use call::device_has_failed;
pub use schedule::{
    CallFailure, Calls, Plan, ScheduledEvent, Trigger, has_failed, on_device_failure,
};
