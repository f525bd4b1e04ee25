//! The calls that can be made to fail, each with the error that an adapter gives.

use crate::injected_event::find_name;
use ferroce_driver::contract::{CONNECT, LISTEN};
use ferroce_driver::{Error, ErrorKind, Result};
use std::str::FromStr;
use std::{fmt, io};

macro_rules! calls {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $errno:ident, $operation:expr;)*) => {
        /// A call of a device that a test can make fail, by its name in libibverbs or librdmacm.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum VerbsCall {
            $($(#[$doc])* #[doc = concat!("It fails with `", stringify!($errno), "`.")] $variant,)*
        }

        impl VerbsCall {
            const NAMES: &[(Self, &str)] = &[$((Self::$variant, $name),)*];

            pub(super) fn operation(self) -> &'static str {
                match self { $(Self::$variant => $operation,)* }
            }

            fn errno(self) -> i32 {
                match self { $(Self::$variant => libc::$errno,)* }
            }
        }
    };
}

calls! {
    /// Creating a protection domain.
    AllocPd = "alloc_pd", ENOMEM, "create a protection domain";
    /// Registering memory of any kind. Ferroce packs small buffers, so not every buffer takes a registration.
    RegMr = "reg_mr", ENOMEM, "register memory";
    /// Creating a memory window.
    AllocMw = "alloc_mw", ENOMEM, "create a memory window";
    /// Creating a completion channel.
    CreateCompChannel = "create_comp_channel", EMFILE, "create a completion channel";
    /// Creating a completion queue.
    CreateCq = "create_cq", ENOMEM, "create a completion queue";
    /// Creating a shared receive queue.
    CreateSrq = "create_srq", ENOMEM, "create a shared receive queue";
    /// Creating a queue pair.
    CreateQp = "create_qp", ENOMEM, "create a queue pair";
    /// Creating an address handle, as when a RoCE peer's MAC address is not found.
    CreateAh = "create_ah", ETIMEDOUT, "create an address handle";
    /// A change of a queue pair other than to RESET or ERR, for the same reason.
    ModifyQp = "modify_qp", ETIMEDOUT, "modify the queue pair";
    /// A post to a send queue, which then takes none of the requests.
    PostSend = "post_send", ENOMEM, crate::core::wqe::POST;
    /// A post to a queue pair's receive queue.
    PostRecv = "post_recv", ENOMEM, crate::core::receive_queue::POST;
    /// A post to a shared receive queue.
    PostSrqRecv = "post_srq_recv", ENOMEM, crate::core::receive_queue::POST;
    /// Starting to listen.
    Listen = "listen", EADDRINUSE, LISTEN;
    /// Sending a request to connect.
    Connect = "connect", ENOMEM, CONNECT;
    /// Accepting a request to connect. The peer is rejected.
    Accept = "accept", ENOMEM, CONNECT;
}

impl VerbsCall {
    /// A post does not enter the kernel, so it works on a device that has failed, and is flushed.
    pub(super) fn is_post(self) -> bool {
        matches!(self, Self::PostSend | Self::PostRecv | Self::PostSrqRecv)
    }

    pub(super) fn failure(self) -> Error {
        let cause = format_args!(
            "{}, by an injected failure of {self}",
            io::Error::from_raw_os_error(self.errno())
        );
        Error::new(ErrorKind::System, self.operation(), cause).with_errno(self.errno())
    }
}

/// The error of a call on a device that has met `device-fatal`.
#[cold]
pub(crate) fn device_has_failed(operation: &'static str, name: &str) -> Error {
    let cause = format_args!("{name} has failed for good, by an injected failure");
    Error::new(ErrorKind::System, operation, cause)
        .with_errno(libc::EIO)
        .with_remedy("destroy its objects, and use another device")
}

impl fmt::Display for VerbsCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for VerbsCall {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_ascii_lowercase();
        find_name(text.trim_start_matches("ibv_").trim_start_matches("rdma_"), "call", Self::NAMES)
    }
}
