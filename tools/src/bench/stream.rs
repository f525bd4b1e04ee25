//! The bandwidth tests, which keep many messages in flight. As in perftest, a side fills its send
//! queues and then polls. Every completion is checked.

use super::plan::{Connection, Verb};
use super::resources::{QpContext, Resources};
use super::watchdog::{MAX_SLEEP, Watchdog};
use anyhow::{Context, Result, ensure};
use ferroce::{ExposedMemory, Operation, QueuePair, RemoteSlice, Request, Source};
use std::time::{Duration, Instant};

/// Posts `count` requests on each queue pair if this side posts, and receives the other side's
/// sends. Returns how long this side's own requests took.
pub(super) fn round(
    resources: &mut Resources,
    count: u64,
    watchdog: &mut Watchdog<'_>,
) -> Result<Duration> {
    let plan = resources.plan;
    let total = count * u64::from(plan.qps);
    let posts = plan.posts(resources.side);
    let receives = plan.test.verb == Verb::Send && plan.posts(resources.side.other());
    let unsignaled = (count.saturating_sub(1) % u64::from(plan.cq_mod)) as u32;
    let unposted = Unposted { requests: if posts { count } else { 0 }, unsignaled };
    let mut unposted = vec![unposted; resources.queue_pairs.len()];
    // An unsignaled request has a completion only if it has memory to hand back.
    let completions = match resources.inline {
        Some(_) => count.div_ceil(plan.cq_mod.into()) * u64::from(plan.qps),
        None => total,
    };
    let (mut unfinished, mut expected) =
        (completions * u64::from(posts), total * u64::from(receives));
    let (start, mut took) = (Instant::now(), None);
    let mut flush_buffer = resources.flush_buffer.clone().filter(|_| posts);

    loop {
        if unfinished == 0
            && let Some(flush_buffer) = flush_buffer.take()
        {
            unfinished = confirm(&mut resources.queue_pairs, &flush_buffer, resources.remote)?;
        }
        if unfinished == 0 && took.is_none() {
            took = Some(start.elapsed());
            watchdog.done()?;
        }
        if let (Some(took), 0) = (took, expected) {
            return Ok(took);
        }
        let mut posted = false;
        for ((tag, queue_pair), unposted) in
            (0..).zip(&mut resources.queue_pairs).zip(&mut unposted)
        {
            let lists = Lists { tag, length: plan.post_list, cq_mod: plan.cq_mod, unposted };
            posted |= post(
                queue_pair,
                plan.test.verb,
                resources.inline.as_deref(),
                resources.remote,
                lists,
            )?;
        }

        let before = unfinished + expected;
        // Poll one batch for each queue pair that may have posted.
        for _ in 0..resources.queue_pairs.len() {
            let sleep = plan.events && !posted && unfinished + expected == before;
            let left = unfinished + expected;
            let (mut tag, mut queue_pair) = (0, &mut resources.queue_pairs[0]);
            let mut reposts = queue_pair.qp.receive_batch();
            for completion in
                if sleep { resources.cq.wait(MAX_SLEEP)? } else { resources.cq.poll()? }
            {
                completion.check()?;
                if completion.tag() != tag {
                    reposts.post()?;
                    tag = completion.tag();
                    queue_pair = &mut resources.queue_pairs[tag as usize];
                    reposts = queue_pair.qp.receive_batch();
                }
                if completion.operation().is_receive() {
                    let (bytes, size) = (completion.bytes(), plan.bytes as usize);
                    ensure!(bytes == size, "a message has {bytes} bytes instead of {size}");
                    reposts.push(tag, completion.into_memory())?;
                    (expected, resources.received) =
                        (expected.saturating_sub(1), resources.received + 1);
                } else {
                    unfinished -= 1;
                    let is_flush_read = || {
                        completion.operation() == Operation::READ && plan.test.verb != Verb::Read
                    };
                    if resources.inline.is_none() && !is_flush_read() {
                        queue_pair.idle.push(completion.into_memory());
                    }
                }
            }
            reposts.post()?;
            if unfinished + expected == left {
                break;
            }
        }
        if posted || unfinished + expected != before {
            watchdog.progress();
        } else if watchdog.idle()? && plan.connection != Connection::Rc {
            // The other side has finished, so the missing messages were dropped.
            expected = 0;
        }
    }
}

/// Posts a read on each queue pair, and returns the number of reads. A read cannot overtake earlier
/// requests, so its completion proves that they arrived.
#[cold]
fn confirm(queue_pairs: &mut [QpContext], into: &ExposedMemory, from: RemoteSlice) -> Result<u64> {
    for (tag, queue_pair) in (0..).zip(&mut *queue_pairs) {
        queue_pair.qp.post(Request::read(into.slice(..from.len().min(1)), from).tag(tag))?;
    }
    Ok(queue_pairs.len() as u64)
}

/// How the requests of one queue pair are posted.
struct Lists<'a> {
    tag: u64,
    /// The requests in each post.
    length: u32,
    cq_mod: u32,
    unposted: &'a mut Unposted,
}

/// What a queue pair has left to post.
#[derive(Clone, Copy)]
struct Unposted {
    requests: u64,
    /// The unsignaled requests before the next signaled one. The last request of all is signaled.
    unsignaled: u32,
}

/// Fills the send queue, and says whether it had room.
#[inline(always)]
fn post(
    queue_pair: &mut QpContext,
    verb: Verb,
    inline: Option<&[u8]>,
    remote: RemoteSlice,
    lists: Lists<'_>,
) -> Result<bool> {
    let QpContext { qp, destination, idle } = queue_pair;
    let mut memory = || idle.pop().context("no buffer is idle");
    match (verb, inline, destination.as_ref()) {
        (Verb::Send, Some(bytes), None) => lists.post(qp, || Ok(Request::send(bytes))),
        (Verb::Send, None, None) => lists.post(qp, || Ok(Request::send(memory()?))),
        (Verb::Send, Some(bytes), Some(to)) => lists.post(qp, || Ok(Request::send(bytes).to(to))),
        (Verb::Send, None, Some(to)) => lists.post(qp, || Ok(Request::send(memory()?).to(to))),
        (Verb::Write, Some(bytes), _) => lists.post(qp, || Ok(Request::write(bytes, remote))),
        (Verb::Write, None, _) => lists.post(qp, || Ok(Request::write(memory()?, remote))),
        (Verb::Read, ..) => lists.post(qp, || Ok(Request::read(memory()?, remote))),
        (Verb::Atomic, ..) => lists.post(qp, || Ok(Request::fetch_and_add(memory()?, remote, 1))),
    }
}

impl Lists<'_> {
    #[inline(never)]
    fn post<M: Source>(
        self,
        qp: &mut QueuePair,
        mut request: impl FnMut() -> Result<Request<M>>,
    ) -> Result<bool> {
        let Unposted { requests: before, mut unsignaled } = *self.unposted;
        let mut next = || -> Result<Request<M>> {
            let (request, is_signaled) = (request()?.tag(self.tag), unsignaled == 0);
            unsignaled = if is_signaled { self.cq_mod } else { unsignaled } - 1;
            Ok(if is_signaled { request } else { request.unsignaled() })
        };
        let (room, length) = (u64::from(qp.send_room()), u64::from(self.length));
        // Only the last list of a round may be short.
        let count = if before <= room { before } else { room - room % length };
        if length == 1 {
            (0..count).try_for_each(|_| anyhow::Ok(qp.post(next()?)?))?;
        } else {
            for first in (0..count).step_by(length as usize) {
                let mut batch = qp.batch();
                (0..length.min(count - first))
                    .try_for_each(|_| anyhow::Ok(batch.push(next()?)?))?;
                batch.post()?;
            }
        }
        *self.unposted = Unposted { requests: before - count, unsignaled };
        Ok(count > 0)
    }
}
