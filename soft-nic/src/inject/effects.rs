//! What each event does to an open device.

use crate::core::data_path::DataPath;
use crate::injected_event::InjectedEvent;
use crate::path::{OpenDevice, Paths, Qp};
use crate::shm::debug_state::{ErrorSource, Work};
use crate::wc_error::WcError;
use ferroce_driver::{Event, QpNumber};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

pub(super) fn queue_pairs(device: &OpenDevice) -> impl Iterator<Item = Arc<Qp>> {
    device.nic.qps.all().into_iter().filter(move |qp| std::ptr::eq(&*qp.device, device))
}

/// Says whether the QP was working until now.
fn fail(qp: &Arc<Qp>) -> bool {
    let was_working = qp.fail();
    if was_working {
        qp.record.debug.record_first_error(
            ErrorSource::Injected,
            WcError::FLUSHED,
            Work::default(),
        );
    }
    was_working
}

/// With `only`, `qp-fatal` spares the other QPs, and `cq-error` hits only that QP's send CQ. Every other
/// event hits the whole device. Call it under no lock of a queue.
pub(super) fn apply(device: &OpenDevice, event: InjectedEvent, only: Option<QpNumber>) {
    let chosen = || queue_pairs(device).filter(|qp| only.is_none_or(|only| only == qp.number));
    let is_for_one_qp = matches!(event, InjectedEvent::QpFatal | InjectedEvent::CqError);
    if is_for_one_qp && only.is_some() && chosen().next().is_none() {
        return;
    }
    // A datagram meets the condition that the device had when the datagram arrived.
    Paths::deliver_datagrams(&device.nic);
    if device.change_condition(|condition| condition.after(event)).is_fatal() {
        return;
    }
    let record = &device.nic.control.debug.devices[device.index];
    record.condition.store(device.condition().0, SeqCst);
    device.path.context.is_cut_off.store(device.condition().is_cut_off(), SeqCst);
    match event {
        InjectedEvent::PortDown
        | InjectedEvent::PortUp
        | InjectedEvent::Stall
        | InjectedEvent::Resume => {
            queue_pairs(device).for_each(|qp| qp.follow_condition());
        }
        InjectedEvent::GidChange => device.events.push(Event::PortAddressChanged(1)),
        InjectedEvent::DeviceFatal => {
            queue_pairs(device).for_each(|qp| _ = fail(&qp));
            device.events.push(Event::DeviceFatal);
            device.nic.paths.cm.agent().wake_all();
        }
        InjectedEvent::QpFatal => {
            chosen().filter(fail).for_each(|qp| device.events.push(Event::QpFatal(qp.number)));
        }
        InjectedEvent::CqError => {
            let only = only.and_then(|_| chosen().next()).map(|qp| qp.send_cq.id);
            let cqs =
                device.nic.cqs.all().into_iter().filter(|cq| std::ptr::eq(&*cq.device, device));
            cqs.filter(|cq| only.is_none_or(|only| only == cq.id)).for_each(|cq| _ = cq.overrun());
        }
    }
}
