//! Which state changes a queue pair allows, and with which attributes.

use crate::QpState::{
    self, Init, ReadyToReceive, ReadyToSend, Reset, SendQueueDrained, SendQueueError,
};
use crate::Transport::{self, Rc, Uc, Ud};
use crate::{Error, ErrorKind, Psn, QpAttributes, QpNumber, Result, check_limit};

const OPERATION: &str = "modify the queue pair";

type Names = &'static [&'static str];

/// The required and the optional attributes of a transition, or `None` if the transition is not
/// allowed.
fn step(transport: Transport, from: QpState, to: QpState) -> Option<(Names, Names)> {
    Some(match (from, to, transport) {
        (_, Reset, _) => (&[], &[]),
        (Reset, QpState::Error, _) => return None,
        (_, QpState::Error, _) => (&[], &[]),

        (Reset, Init, Ud) => (&["port", "pkey_index", "qkey"], &[]),
        (Reset, Init, _) => (&["port", "pkey_index", "access"], &[]),
        (Init, Init, Ud) => (&[], &["port", "pkey_index", "qkey"]),
        (Init, Init, _) => (&[], &["port", "pkey_index", "access"]),

        (Init, ReadyToReceive, Ud) => (&[], &["pkey_index", "qkey"]),
        (Init, ReadyToReceive, Uc) => {
            (&["path", "path_mtu", "dest_qpn", "rq_psn"], &["pkey_index", "access"])
        }
        (Init, ReadyToReceive, Rc) => (
            &["path", "path_mtu", "dest_qpn", "rq_psn", "max_dest_rd_atomic", "min_rnr_timer"],
            &["pkey_index", "access"],
        ),

        (ReadyToReceive, ReadyToSend, Ud) => (&["sq_psn"], &["qkey"]),
        (ReadyToReceive, ReadyToSend, Uc) => (&["sq_psn"], &["access"]),
        (ReadyToReceive, ReadyToSend, Rc) => (
            &["sq_psn", "max_rd_atomic", "timeout", "retry_count", "rnr_retry"],
            &["access", "min_rnr_timer"],
        ),

        (ReadyToSend | SendQueueDrained | SendQueueError, ReadyToSend, Ud) => (&[], &["qkey"]),
        (ReadyToSend | SendQueueDrained | SendQueueError, ReadyToSend, Uc) => (&[], &["access"]),
        (ReadyToSend | SendQueueDrained, ReadyToSend, Rc) => (&[], &["access", "min_rnr_timer"]),

        (ReadyToSend, SendQueueDrained, _) => (&[], &["notify_drained"]),
        (SendQueueDrained, SendQueueDrained, Ud) => (&[], &["pkey_index", "qkey"]),
        (SendQueueDrained, SendQueueDrained, Uc) => (&[], &["pkey_index", "access", "path"]),
        (SendQueueDrained, SendQueueDrained, Rc) => (
            &[],
            &[
                "port",
                "pkey_index",
                "access",
                "path",
                "timeout",
                "retry_count",
                "rnr_retry",
                "max_rd_atomic",
                "max_dest_rd_atomic",
                "min_rnr_timer",
            ],
        ),
        _ => return None,
    })
}

/// Checks a change to a queue pair in state `from`, as far as the rules are the same on every
/// device. Returns the new state.
pub fn check_transition(
    transport: Transport,
    from: QpState,
    changes: &QpAttributes,
) -> Result<QpState> {
    let to = changes.state.unwrap_or(from);
    let Some((required, optional)) = step(transport, from, to) else {
        let cause = format_args!("{transport} has no transition from {from} to {to}");
        return Err(Error::new(ErrorKind::InvalidState, OPERATION, cause)
            .with_remedy("go through RESET, INIT, RTR and RTS in that order"));
    };
    let given = changes.names();
    let missing: Vec<_> = required.iter().filter(|name| !given.contains(name)).copied().collect();
    if !missing.is_empty() {
        let cause = format_args!("{transport} {from} to {to} lacks {}", missing.join(", "));
        return Err(Error::new(ErrorKind::MissingAttribute, OPERATION, cause)
            .with_remedy(format_args!("set all of {}", required.join(", "))));
    }
    let allowed = |name| name == "state" || required.contains(&name) || optional.contains(&name);
    if let Some(name) = given.into_iter().find(|name| !allowed(name)) {
        let cause = format_args!("{transport} {from} to {to} does not take {name}");
        return Err(Error::new(ErrorKind::InvalidInput, OPERATION, cause)
            .with_remedy("leave that attribute out"));
    }
    check_ranges(changes)?;
    Ok(to)
}

fn check_ranges(changes: &QpAttributes) -> Result<()> {
    [
        ("dest_qpn", changes.dest_qpn.map(|qpn| qpn.0), QpNumber::MAX.0),
        ("rq_psn", changes.rq_psn.map(|psn| psn.0), Psn::MAX.0),
        ("sq_psn", changes.sq_psn.map(|psn| psn.0), Psn::MAX.0),
        ("min_rnr_timer", changes.min_rnr_timer.map(u32::from), 31),
        ("timeout", changes.timeout.map(u32::from), 31),
        ("retry_count", changes.retry_count.map(u32::from), 7),
        ("rnr_retry", changes.rnr_retry.map(u32::from), 7),
    ]
    .into_iter()
    .try_for_each(|(field, value, limit)| check_limit(OPERATION, field, value.unwrap_or(0), limit))
}
