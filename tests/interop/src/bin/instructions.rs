//! Counts the instructions of a post and its poll, under callgrind, over a provider that only hands
//! back each `wr_id`. It fails if a layer adds more than its budget to direct `rdma-sys` calls.
//!
//! Each loop posts a request for a buffer, polls, checks the status and reads the tag. All three
//! reuse one request, and get its fields from memory, as a program with many buffers would.

use ferroce::raw::{self, Opcode, ReceiveRequest, SendRequest, Sge, WorkCompletion};
use ferroce::{Buffer, Device, RemoteKey, RemoteSlice, Request, Status};
use ferroce_mock_adapter::{LIBRARY, install, tables};
use rdma_sys as c;
use std::hint::black_box;
use std::process::{Command, ExitCode};
use std::{env, mem, ptr};

/// Each layer, with the most that it may add.
const LAYERS: [(&str, f64); 2] = [("raw", 30.0), ("safe", 120.0)];
const OPERATIONS: [&str; 4] = ["write", "read", "send", "receive"];
const ROUNDS: u64 = 100_000;

const WRITE: u32 = Opcode::WRITE.0;
const READ: u32 = Opcode::READ.0;
const SEND: u32 = Opcode::SEND.0;
const RECEIVE: u32 = u32::MAX;

/// What a request is made of.
struct Job {
    local: Sge,
    remote: RemoteSlice,
}

/// Queues of the mock's. This program is not linked to any libibverbs, so it looks the calls up.
fn c_queues() -> (*mut c::ibv_qp, *mut c::ibv_cq) {
    // SAFETY: each of these calls takes up to five words and returns one, and gets what it needs.
    unsafe {
        type Call = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> usize;
        let call = |name: &str, a, b| LIBRARY.get::<Call>(name).unwrap()(a, b, 0, 0, 0);
        let (mut count, mut parts) = (0, mem::zeroed::<c::ibv_qp_init_attr>());
        let list = call("ibv_get_device_list", &raw mut count as usize, 0);
        let context = call("ibv_open_device", *(list as *const usize), 0);
        let cq = call("ibv_create_cq", context, 256) as *mut c::ibv_cq;
        (parts.send_cq, parts.recv_cq) = (cq, cq);
        let pd = call("ibv_alloc_pd", context, 0);
        (call("ibv_create_qp", pd, &raw mut parts as usize) as *mut c::ibv_qp, cq)
    }
}

#[inline(never)]
fn direct<const OPERATION: u32>(job: &Job, rounds: u64) -> u64 {
    let ((qp, cq), mut tags) = (c_queues(), 0);
    // SAFETY: zeros are valid in C's structures, and the provider follows only the lists.
    unsafe {
        let (mut send, mut receive): (c::ibv_send_wr, c::ibv_recv_wr) = mem::zeroed();
        let (mut sge, mut done): (c::ibv_sge, c::ibv_wc) = mem::zeroed();
        let sge = &raw mut sge;
        (send.sg_list, send.num_sge, receive.sg_list, receive.num_sge) = (sge, 1, sge, 1);
        (send.opcode, send.send_flags) = (OPERATION, c::ibv_send_flags::IBV_SEND_SIGNALED.0);
        for tag in 0..rounds {
            let Job { local, remote } = black_box(job);
            *sge = c::ibv_sge { addr: local.addr, length: local.length, lkey: local.lkey.0 };
            if OPERATION == RECEIVE {
                receive.wr_id = tag;
                assert!(c::ibv_post_recv(qp, &mut receive, &mut ptr::null_mut()) == 0);
            } else {
                send.wr_id = tag;
                if OPERATION != SEND {
                    send.wr.rdma = c::rdma_t { remote_addr: remote.addr(), rkey: remote.rkey().0 };
                }
                assert!(c::ibv_post_send(qp, &mut send, &mut ptr::null_mut()) == 0);
            }
            assert!(c::ibv_poll_cq(cq, 1, &mut done) == 1 && done.status == 0);
            tags += done.wr_id;
        }
    }
    tags
}

#[inline(never)]
fn raw<const OPERATION: u32>(device: &Device, job: &Job, rounds: u64) -> ferroce::Result<u64> {
    let (pd, mut cq) = (device.protection_domain()?, raw::CompletionQueue::new(device, 256, None)?);
    let mut qp = raw::QueuePair::builder(&pd, &cq).build()?;
    qp.connect(&qp.address())?;
    let (mut sge, mut done, mut tags) = ([Sge::default()], [WorkCompletion::default()], 0);
    let mut send = [SendRequest::new(0, Opcode(OPERATION), &sge)];
    for tag in 0..rounds {
        let Job { local, remote } = black_box(job);
        sge[0] = *local;
        // SAFETY: the list is in place, and the provider touches no memory.
        unsafe {
            if OPERATION == RECEIVE {
                qp.post_receive(&mut [ReceiveRequest::new(tag, &sge)])?;
            } else {
                send[0].set_sges(&sge).wr_id = tag;
                if OPERATION != SEND {
                    send[0].set_remote(remote.addr(), remote.rkey());
                }
                qp.post_send(&mut send)?;
            }
        }
        assert!(cq.poll(&mut done)? == 1 && done[0].status == Status::SUCCESS);
        tags += done[0].wr_id;
    }
    Ok(tags)
}

#[inline(never)]
fn safe<const OPERATION: u32>(device: &Device, job: &Job, rounds: u64) -> ferroce::Result<u64> {
    let (pd, mut cq) = (device.protection_domain()?, device.completion_queue(256)?);
    let mut qp = pd.queue_pair(&cq).build()?;
    qp.connect(&qp.address())?;
    let (mut buffer, mut tags): (Buffer, _) = (pd.buffer(job.local.length as usize)?, 0);
    for tag in 0..rounds {
        let remote = black_box(job).remote;
        match OPERATION {
            WRITE => qp.post(Request::write(buffer, remote).tag(tag))?,
            READ => qp.post(Request::read(buffer, remote).tag(tag))?,
            SEND => qp.post(Request::send(buffer).tag(tag))?,
            _ => qp.receive(tag, buffer)?,
        }
        let done = cq.poll()?.next().unwrap();
        done.check()?;
        tags += done.tag();
        buffer = done.into_buffer().unwrap();
    }
    Ok(tags)
}

fn play<const OPERATION: u32>(layer: &str, rounds: u64) {
    install([tables::connectx4()]);
    let device = Device::builder().device("mlx5_0").open().unwrap();
    let local = Sge { length: 64, ..Sge::default() };
    let job = Job { local, remote: RemoteSlice::new(4096, 64, RemoteKey(1)) };
    let tags = match layer {
        "raw" => raw::<OPERATION>(&device, &job, rounds).unwrap(),
        "safe" => safe::<OPERATION>(&device, &job, rounds).unwrap(),
        _ => direct::<OPERATION>(&job, rounds),
    };
    assert_eq!(tags, (0..rounds).sum::<u64>());
}

/// The difference between a long run and a short one leaves out the setup.
fn count(operation: &str, layer: &str) -> f64 {
    let [short, long]: [f64; 2] = [ROUNDS, 2 * ROUNDS].map(|rounds| {
        let mut valgrind = Command::new("valgrind");
        valgrind.args(["--tool=callgrind", "--callgrind-out-file=/dev/null"]);
        valgrind.arg(env::current_exe().unwrap()).args([operation, layer, &rounds.to_string()]);
        let output = valgrind.output().expect("valgrind must be installed");
        let report = String::from_utf8_lossy(&output.stderr);
        let total = report.lines().find_map(|line| line.split_once("Collected : ")?.1.parse().ok());
        total.filter(|_| output.status.success()).unwrap_or_else(|| panic!("{report}"))
    });
    f64::round((long - short) / ROUNDS as f64)
}

fn main() -> ExitCode {
    if let [operation, layer, rounds] = &env::args().skip(1).collect::<Vec<_>>()[..] {
        let plays = [play::<WRITE>, play::<READ>, play::<SEND>, play::<RECEIVE>];
        let index = OPERATIONS.iter().position(|name| name == operation).unwrap();
        plays[index](layer, rounds.parse().unwrap());
        return ExitCode::SUCCESS;
    }
    let mut verdict = ExitCode::SUCCESS;
    for operation in OPERATIONS {
        let floor = count(operation, "direct");
        print!("{operation:8} rdma-sys {floor:3}");
        for (layer, budget) in LAYERS {
            let added = count(operation, layer) - floor;
            print!("   {layer} {added:+3}");
            if added > budget {
                print!(" (over its budget of {budget})");
                verdict = ExitCode::FAILURE;
            }
        }
        println!();
    }
    verdict
}
