//! A write and a send between two queue pairs.

use ferroce::{Access, Device, Request};
use std::time::Duration;

fn main() -> ferroce::Result<()> {
    let device = Device::open()?;
    let pd = device.protection_domain()?;
    let mut cq = device.completion_queue(512)?;

    // Two processes would swap these addresses, as text or as bytes.
    let mut client = pd.queue_pair(&cq).build()?;
    let mut server = pd.queue_pair(&cq).build()?;
    client.connect(&server.address())?;
    server.connect(&client.address())?;

    // The client writes into the server's memory, and then tells it so.
    let board = pd.expose(Access::REMOTE_WRITE).allocate(11)?;
    server.receive(1, pd.buffer(64)?)?;
    client.post(Request::write("hello, RDMA", board.remote()).unsignaled())?;
    client.post(Request::send("look at the board").unsignaled())?;

    let message = cq.next(Duration::from_secs(5))?;
    message.check()?;
    println!("{}", String::from_utf8_lossy(message.data()));
    println!("{}", String::from_utf8_lossy(&board.to_vec()));
    Ok(())
}
