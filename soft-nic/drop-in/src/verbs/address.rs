//! Paths and address handles.
//!
//! With no profile, the port reports Ethernet, yet has a LID, because many programs address a peer by LID alone
//! unless they are given a GID index. A path with only a LID reaches this host.

use super::context::Context;
use super::domains::{InDomain, Pd};
use crate::boundary::{Failure, Out, Result, code, invalid, non_null, pointer, status};
use crate::object::{Kind, Object, Ptr};
use ferroce_driver::abi::*;
use ferroce_driver::contract::{AddressHandle as _, Device as _};
use ferroce_driver::{
    CompletionFlags, GRH_BYTES, GlobalRoute, Handle, NetworkHeader, Path, WorkCompletion,
};
use ferroce_soft_nic as soft;
use ferroce_soft_nic::Presentation;
use ferroce_soft_nic::identity::{lid, loopback_of};
use libc::c_int;

pub(super) fn path(shown: &Presentation, attributes: &ibv_ah_attr) -> Result<Path> {
    let (mut path, port) = (Path::from(attributes), shown.port());
    if let Some(GlobalRoute { sgid_index, .. }) =
        path.global.filter(|_| attributes.port_num == port.number)
        && i32::from(sgid_index) < shown.record.port.attr.gid_tbl_len
    {
        let is_empty = port.gids.iter().all(|entry| entry.index != sgid_index);
        if let (true, Err(error)) = (is_empty, shown.info.check_path("", &path)) {
            return Err(Failure::new(libc::ENODATA, error.explanation()));
        }
    }
    // UCX sets all 32 bits of the flow label, and adapters read only the low 20.
    path.global.iter_mut().for_each(|route| route.flow_label &= 0xf_ffff);
    if is_by_lid_on_ethernet(shown, attributes) {
        let own = port
            .gids
            .iter()
            .map(|entry| (entry.gid, entry.index))
            .find(|(gid, _)| lid(gid.to_ip()) == path.dlid);
        let of_other_device = || {
            let to = loopback_of(path.dlid)?;
            Some((
                to.into(),
                port.gids.iter().find(|entry| entry.gid.to_ip().is_ipv4() == to.is_ipv4())?.index,
            ))
        };
        let (dgid, sgid_index) = own.or_else(of_other_device).ok_or_else(|| {
            invalid(format_args!(
                "is_global is 0, and dlid {} is not this host's; address the peer by its GID, as \
                 `-g 0` or `-x 0` makes many programs do",
                path.dlid
            ))
        })?;
        path.global = Some(GlobalRoute::new(dgid, sgid_index));
    }
    Ok(path)
}

/// Whether only the soft NIC's own LID makes this path work.
pub(super) fn is_by_lid_on_ethernet(shown: &Presentation, attributes: &ibv_ah_attr) -> bool {
    attributes.is_global == 0 && !shown.has_profile
}

pub(super) struct Ah {
    pub(super) handle: Handle,
    _soft: soft::AddressHandle,
    _pd: InDomain,
}

impl Kind for Ah {
    type CStruct = ibv_ah;
    const NAME: &str = "the address handle";
}

fn create(pd: Ptr<Pd>, attributes: &ibv_ah_attr) -> Result<*mut ibv_ah> {
    let pd = InDomain::new(pd)?;
    let soft =
        pd.domain.device.address_handle(&pd.domain.soft, &path(&pd.context.shown, attributes)?)?;
    if is_by_lid_on_ethernet(&pd.context.shown, attributes) {
        pd.domain.device.report_no_gid(None);
    }
    let c_struct = ibv_ah { context: pd.context.as_c(), pd: pd.as_c(), handle: 0 };
    Ok(Object::publish(c_struct, Ah { handle: soft.handle(), _soft: soft, _pd: pd }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: Ptr<Pd>, attributes: Option<&ibv_ah_attr>) -> *mut ibv_ah {
    pointer("ibv_create_ah", || create(pd, non_null(attributes, "attr")?))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(ah: Ptr<Ah>) -> c_int {
    code("ibv_destroy_ah", || ah.release())
}

type Grh = [u8; GRH_BYTES];

/// Builds the address for a reply to a datagram, from the datagram's completion and GRH.
fn reply_address(
    shown: &Presentation,
    number: u8,
    wc: Option<&WorkCompletion>,
    grh: Option<&Grh>,
) -> Result<ibv_ah_attr> {
    let (wc, port, mut path) = (non_null(wc, "wc")?, &shown.wire.ports[0], Path::new(number));
    if !wc.flags.contains(CompletionFlags::GRH) {
        (path.dlid, path.service_level) = (wc.slid, wc.sl);
        let has_sender = (wc.slid != 0).then(|| (&path).into());
        return has_sender.ok_or_else(|| invalid("the completion is not that of a datagram"));
    }
    let header = NetworkHeader::parse(non_null(grh, "grh")?);
    let NetworkHeader { source, mut route } = header
        .ok_or_else(|| invalid("grh is not the start of the buffer that the datagram came in"))?;
    let to = route.dgid.to_ip();
    let own = port.gids.iter().find(|entry| match entry.gid.to_ip() {
        ip if to.is_multicast() => ip.is_ipv4() == to.is_ipv4(),
        ip => ip == to,
    });
    let own = own.ok_or_else(|| {
        invalid(format_args!("the datagram was for {to}, which is not an address of this port"))
    })?;
    (route.dgid, route.sgid_index) = (source, own.index);
    path.global = Some(route);
    Ok((&shown.shown_path(path)).into())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_init_ah_from_wc(
    context: Ptr<Context>,
    port: u8,
    wc: Option<&WorkCompletion>,
    grh: Option<&Grh>,
    into: Out<'_, ibv_ah_attr>,
) -> c_int {
    status("ibv_init_ah_from_wc", || {
        non_null(into, "ah_attr")?.write(reply_address(&context.get()?.shown, port, wc, grh)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    pd: Ptr<Pd>,
    wc: Option<&WorkCompletion>,
    grh: Option<&Grh>,
    port: u8,
) -> *mut ibv_ah {
    pointer("ibv_create_ah_from_wc", || {
        create(pd, &reply_address(&pd.get()?.context.shown, port, wc, grh)?)
    })
}
