//! What the fuzzers run: any bytes go through the parsers, and on into the state machines.

use super::cm::exchange::{Exchange, answer_for_nobody};
use super::cm::message::{self, Found, Message, Reply};
use super::icrc::{Envelope, Icrc};
use super::opcode::Traits;
use super::packet::Header;
use super::requester::{Requester, Requests, Work};
use super::responder::{Responder, Target};
use super::tally::Count;
use super::{Payload, Sink};
use crate::fault::{Cause, Fault};
use crate::piece::{Piece, Refusal};
use ferroce_driver::{Mtu, Opcode, Psn, QpAttributes, SendFlags, Transport};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Checks that each packet reads back.
struct Checked;

impl Sink for Checked {
    fn send<E>(
        &mut self,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut Payload<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut packet = vec![0; header.packet_bytes(length)];
        fill(&mut header.encode(length, &mut packet).into())?;
        assert_eq!(Header::parse(&packet).map(|(_, payload)| payload.len()), Some(length));
        Ok(())
    }

    fn count(&mut self, _: Count) {}
}

/// Checks what the `unsafe` code behind these traits relies on: data lies within its request.
struct Host {
    lengths: VecDeque<u32>,
}

impl Host {
    fn touch(piece: &Piece, bytes: usize) -> Result<(), Refusal> {
        assert!(piece.offset as usize + bytes <= piece.length as usize);
        match (piece.key % 8, piece.length) {
            (1, _) | (_, 100_000..) => Err(Refusal::Access(Cause::BadKey)),
            _ if piece.extra == 2 && !piece.opcode.fetches() => Err(Refusal::NoReceive),
            _ => Ok(()),
        }
    }
}

impl Target for Host {
    fn store(&mut self, piece: &Piece, from: &[u8]) -> Result<(), Refusal> {
        assert!(!piece.opcode.fetches());
        Self::touch(piece, from.len())
    }

    fn fetch(&mut self, piece: &Piece, into: &mut Payload<'_>) -> Result<(), Refusal> {
        Self::touch(piece, into.bytes.len())
    }

    fn refuse(&mut self, refusal: Refusal, _: Option<Opcode>) -> bool {
        refusal != Refusal::NoReceive
    }
}

impl Requests for Host {
    fn gather(&mut self, index: usize, offset: u32, into: &mut Payload<'_>) -> Result<(), Fault> {
        assert!(offset as usize + into.bytes.len() <= self.lengths[index] as usize);
        Ok(())
    }

    fn scatter(&mut self, offset: u32, from: &[u8]) -> Result<(), Fault> {
        assert!(offset as usize + from.len() <= self.lengths[0] as usize);
        Ok(())
    }

    fn end(&mut self, length: u32) {
        assert_eq!(self.lengths.pop_front(), Some(length));
    }
}

/// `bytes` are packets, each behind two bytes: its length in words, and how much time passes.
pub fn packets(mut bytes: &[u8]) {
    let attributes = QpAttributes::default().path_mtu(Mtu::B256).max_rd_atomic(2).timeout(14);
    let (mut now, attributes) = (Instant::now(), attributes.retry_count(3).rnr_retry(2));
    let mut responders =
        [Transport::Rc, Transport::Uc].map(|kind| Responder::new(kind, &attributes));
    let (mut requester, mut host) =
        (Requester::new(Transport::Rc, 8, 16, now), Host { lengths: VecDeque::new() });
    requester.configure(&attributes);
    for (opcode, length) in [(0, 600), (4, 700), (2, 0), (6, 8), (4, 9000), (3, 256), (5, 8)] {
        let (opcode, flags) = (Opcode(opcode), SendFlags::SIGNALED);
        requester.push(Work {
            opcode,
            flags,
            length,
            address: 0,
            key: 0,
            operands: [0; 2],
            extra: 0,
        });
        host.lengths.push_back(length);
    }
    let envelope =
        Envelope { from: [192, 0, 2, 1].into(), from_port: 1, to: [192, 0, 2, 2].into() };
    _ = Icrc::default().check(&envelope, 0, &mut bytes.to_vec());
    while let [words, pause, rest @ ..] = bytes {
        let packet;
        (packet, bytes) = rest.split_at(rest.len().min(4 * usize::from(*words)));
        now += Duration::from_micros(u64::from(*pause).pow(2));
        let mut outcome = requester.transmit(now, pause % 2 == 1, &mut host, &mut Checked);
        if let Some((header, payload)) = Header::parse(packet) {
            let mut again = vec![0; header.packet_bytes(payload.len())];
            header.encode(payload.len(), &mut again).copy_from_slice(payload);
            assert_eq!(Header::parse(&again), Some((header, payload)));
            let responder =
                &mut responders[usize::from(header.code.transport() == Some(Transport::Uc))];
            if header.code.traits().intersects(Traits::RESPONSE) {
                outcome = outcome.and_then(|()| {
                    requester.handle(now, (&header, payload), &mut host, &mut Checked)
                });
            } else {
                responder.handle((&header, payload), &mut host, &mut Checked);
                responder.transmit(&mut host, &mut Checked);
            }
        }
        if outcome.is_err() {
            requester.restart(Psn(0));
        }
    }
}

/// `bytes` are management datagrams, each behind a byte that says what the program does meanwhile.
pub fn manager(bytes: &[u8]) {
    let (mut now, mut exchanges) = (Instant::now(), Vec::new());
    for (action, datagram) in bytes.chunks(1 + message::BYTES).filter_map(<[u8]>::split_first) {
        let Some(message) = Message::parse(datagram) else { continue };
        assert_eq!(Message::parse(&message.encode()).as_ref(), Some(&message));
        // Two hosts that know nothing must not answer each other for ever.
        assert!(std::iter::successors(Some(message.clone()), answer_for_nobody).nth(3).is_none());
        if exchanges.is_empty() && message.body.call().is_some() {
            exchanges
                .extend([Exchange::ask(now, message.clone()), Exchange::asked(1, message.clone())]);
        }
        now += Duration::from_millis(u64::from(action / 8).pow(3));
        for exchange in &mut exchanges {
            match action % 8 {
                0 => _ = exchange.accept(now, Reply::default().into()),
                1 => _ = exchange.accept(now, Found::default().into()),
                2 => _ = exchange.confirm(),
                3 => exchange.close(now, datagram),
                _ => {}
            }
            exchange.handle(now, message.clone());
            exchange.keep_time(now);
            assert!(exchange.deadline().is_none_or(|at| at > now) && exchange.notices.len() <= 3);
            assert!(
                exchange.take_outgoing().is_none_or(|out| Message::parse(&out.encode()).is_some())
            );
        }
    }
}
