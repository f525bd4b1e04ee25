//! Two safe queue pairs in one process, on the device that the `FERROCE_*` variables choose.

use crate::{BY_ADDRESS, PATIENCE};
use ferroce::{
    Completion, CompletionQueue, Connection, Device, Listener, ProtectionDomain, QueuePair,
    QueuePairBuilder, Transport,
};
use std::thread;

/// Two connected queue pairs, each with a completion queue.
#[expect(missing_docs, reason = "the names say it")]
pub struct Pair {
    pub pd: ProtectionDomain,
    pub a: QueuePair,
    pub b: QueuePair,
    pub a_cq: CompletionQueue,
    pub b_cq: CompletionQueue,
}

/// A pair with the default settings.
pub fn pair() -> Pair {
    pair_with(|qp| qp)
}

/// A pair, which is connected unless it is for datagrams.
pub fn pair_with(settings: impl Fn(QueuePairBuilder<'_>) -> QueuePairBuilder<'_>) -> Pair {
    let device = Device::open().unwrap();
    let pd = device.protection_domain().unwrap();
    let [a_cq, b_cq] = [(); 2].map(|()| device.completion_queue(256).unwrap());
    let [mut a, mut b] = [&a_cq, &b_cq].map(|cq| settings(pd.queue_pair(cq)).build().unwrap());
    if a.address().transport() != Transport::Ud {
        join(&device, &mut a, &mut b);
    }
    Pair { pd, a, b, a_cq, b_cq }
}

/// Connects two queue pairs, by their addresses if the device can.
pub fn join(device: &Device, a: &mut QueuePair, b: &mut QueuePair) {
    if device.info().capabilities.contains(BY_ADDRESS) {
        a.connect(&b.address()).unwrap();
        return b.connect(&a.address()).unwrap();
    }
    let listener = Listener::bind(device, "localhost:0").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| Connection::connect(a, listener.local_addr(), &[], PATIENCE).unwrap());
        listener.next(PATIENCE).unwrap().accept(b, &[], PATIENCE).unwrap();
    });
}

/// The next completion, which must be a success.
#[track_caller]
pub fn success(cq: &mut CompletionQueue) -> Completion {
    let completion = cq.next(PATIENCE).unwrap();
    completion.check().unwrap();
    completion
}
