//! A write and a send between two queue pairs.

use ferroce::{Access, Connection, Device, Listener, Request};
use std::{thread, time::Duration};

const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> ferroce::Result<()> {
    // The best adapter, or else the soft NIC.
    let device = Device::open()?;
    let pd = device.protection_domain()?;
    let mut cq = device.completion_queue(512)?;

    // A client and a server, which could as well be on two hosts.
    let mut client = pd.queue_pair(&cq).build()?;
    let mut server = pd.queue_pair(&cq).build()?;
    let listener = Listener::bind(&device, "localhost:0")?;
    thread::scope(|scope| {
        let accepted = scope.spawn(|| listener.next(TIMEOUT)?.accept(&mut server, &[], TIMEOUT));
        Connection::connect(&mut client, listener.local_addr(), &[], TIMEOUT)?;
        accepted.join().unwrap()
    })?;

    // The client writes into the server's memory, and then sends a message to say so.
    let board = pd.expose(Access::REMOTE_WRITE).allocate(11)?;
    server.receive(1, pd.buffer(64)?)?;
    client.post(Request::write("hello, RDMA", board.remote()).unsignaled())?;
    client.post(Request::send("look at the board").unsignaled())?;

    let message = cq.next(TIMEOUT)?;
    message.check()?;
    println!("{}", String::from_utf8_lossy(message.data()));
    println!("{}", String::from_utf8_lossy(&board.to_vec()));
    Ok(())
}
