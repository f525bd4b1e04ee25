//! The calls that query the device and its port.

use super::context::Context;
use crate::boundary::{Failure, Out, Result, code, fill_sized, guard, invalid, non_null, status};
use crate::object::Ptr;
use ferroce_driver::abi::*;
use ferroce_driver::{Departures, GidEntry, GidType, PortInfo};
use ferroce_soft_nic::Presentation;
use libc::c_int;
use nix::net::if_::if_nametoindex;
use std::mem::offset_of;

/// `ibv_query_gid_type` has its own codes, which differ from those of `enum ibv_gid_type`.
const IBV_GID_TYPE_SYSFS_ROCE_V2: u32 = 1;

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(context: Ptr<Context>, into: Out<'_, ibv_device_attr>) -> c_int {
    code("ibv_query_device", || {
        context.get()?.check_alive()?;
        non_null(into, "device_attr")?.write(context.get()?.shown.record.device.orig_attr);
        Ok(())
    })
}

/// Tells Ferroce's hardware driver what the device imitates. A profile can have departures that the
/// driver's table lacks for its family.
#[unsafe(no_mangle)]
extern "C" fn ferroce_departures(context: Ptr<Context>) -> u64 {
    context.get().map_or(0, |context| context.shown.info.departures.bits())
}

pub(super) unsafe extern "C" fn query_device_ex(
    context: Ptr<Context>,
    _input: *const u32,
    into: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    code("ibv_query_device_ex", || {
        context.get()?.check_alive()?;
        // SAFETY: the header passes the size of its structure.
        unsafe { fill_sized(into, size, &context.get()?.shown.record.device) }
    })
}

pub(super) extern "C" fn query_rt_values(
    context: Ptr<Context>,
    values: Option<&mut ibv_values_ex>,
) -> c_int {
    code("ibv_query_rt_values_ex", || {
        let (context, values) = (context.get()?, non_null(values, "values")?);
        context.check_has(Departures::NO_TIMESTAMPS)?;
        if values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK != 0 {
            return Err(invalid("comp_mask may have only IBV_VALUES_MASK_RAW_CLOCK"));
        }
        // As with mlx5, `tv_nsec` holds the whole count of ticks.
        values.raw_clock = libc::timespec {
            tv_sec: 0,
            tv_nsec: context.shown.ticks(ferroce_soft_nic::monotonic_time()) as _,
        };
        Ok(())
    })
}

fn port(context: &Ptr<Context>, number: impl Into<u32>) -> Result<&PortInfo> {
    match number.into() {
        1 => Ok(context.get()?.shown.port()),
        number => {
            Err(invalid(format_args!("the port is {number}, and the device has only port 1")))
        }
    }
}

pub(super) unsafe extern "C" fn query_port(
    context: Ptr<Context>,
    number: u8,
    into: *mut ibv_port_attr_ex,
    size: usize,
) -> c_int {
    code("ibv_query_port", || {
        let context = port(&context, number).and(context.get())?;
        context.check_alive()?;
        let mut attributes = context.shown.record.port;
        Presentation::set_state(&mut attributes, context.device()?.is_port_active());
        // SAFETY: the header passes the size of its structure.
        unsafe { fill_sized(into, size, &attributes) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(
    context: Ptr<Context>,
    number: u8,
    into: *mut ibv_port_attr_ex,
) -> c_int {
    // SAFETY: even in the oldest header, the structure extends to `port_cap_flags2`.
    unsafe { query_port(context, number, into, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port_speed(
    context: Ptr<Context>,
    number: u32,
    into: Out<'_, u64>,
) -> c_int {
    code("ibv_query_port_speed", || {
        port(&context, number)?;
        let record = &context.get()?.shown.record;
        let bits_per_second = record.port.describe(1, record.provider).bits_per_second;
        // The unit is 100 Mb/s.
        non_null(into, "port_speed")?.write(bits_per_second / 100_000_000);
        Ok(())
    })
}

/// Programs find the end of a table by querying until they fail, so this failure prints nothing.
const BEYOND_THE_TABLE: Failure = Failure::quiet(libc::EINVAL);

fn gid(context: &Ptr<Context>, number: impl Into<u32>, index: u32) -> Result<Option<&GidEntry>> {
    let gids = &port(context, number)?.gids;
    let is_within = index < context.get()?.shown.record.port.attr.gid_tbl_len as u32;
    is_within
        .then(|| gids.iter().find(|entry| u32::from(entry.index) == index))
        .ok_or(BEYOND_THE_TABLE)
}

fn describe_gid(entry: &GidEntry) -> ibv_gid_entry {
    ibv_gid_entry {
        gid: ibv_gid { raw: entry.gid.0 },
        gid_index: entry.index.into(),
        port_num: 1,
        gid_type: match entry.gid_type {
            GidType::RoceV2 => IBV_GID_TYPE_ROCE_V2,
            GidType::RoceV1 => IBV_GID_TYPE_ROCE_V1,
            _ => IBV_GID_TYPE_IB,
        },
        ndev_ifindex: entry
            .interface
            .as_deref()
            .and_then(|name| if_nametoindex(name).ok())
            .unwrap_or(0),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: Ptr<Context>,
    number: u8,
    index: u32,
    into: Out<'_, [u8; 16]>,
) -> c_int {
    status("ibv_query_gid", || {
        non_null(into, "gid")?
            .write(gid(&context, number, index)?.map_or([0; 16], |entry| entry.gid.0));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    context: Ptr<Context>,
    number: u8,
    index: u32,
    into: Out<'_, u32>,
) -> c_int {
    status("ibv_query_gid_type", || {
        let is_v2 =
            gid(&context, number, index)?.is_some_and(|entry| entry.gid_type == GidType::RoceV2);
        non_null(into, "type")?.write(if is_v2 { IBV_GID_TYPE_SYSFS_ROCE_V2 } else { 0 });
        Ok(())
    })
}

fn check_no_flags(flags: u32) -> Result {
    (flags == 0).then_some(()).ok_or_else(|| invalid("flags must be 0"))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: Ptr<Context>,
    number: u32,
    index: u32,
    into: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    code("ibv_query_gid_ex", || {
        check_no_flags(flags)?;
        let entry = gid(&context, number, index)?.ok_or(Failure::quiet(libc::ENODATA))?;
        // SAFETY: the header passes the size of its structure.
        unsafe { fill_sized(into, size, &describe_gid(entry)) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: Ptr<Context>,
    into: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let count = guard("ibv_query_gid_table", || {
        check_no_flags(flags)?;
        let gids = &context.get()?.shown.port().gids;
        if room < gids.len() {
            return Err(invalid(format_args!(
                "max_entries is {room}, and the GID table has {} entries",
                gids.len()
            )));
        }
        for (index, entry) in gids.iter().enumerate() {
            // SAFETY: the program's array has `room` entries of `size` bytes.
            unsafe {
                fill_sized(into.wrapping_byte_add(index * size), size, &describe_gid(entry))?
            };
        }
        Ok(gids.len() as isize)
    });
    count.unwrap_or_else(|errno| -errno as isize)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    context: Ptr<Context>,
    number: u8,
    index: u32,
    into: Out<'_, u16>,
) -> c_int {
    status("ibv_query_pkey", || {
        let pkey = port(&context, number)?.pkeys.get(index as usize).unwrap_or(&0);
        if index >= context.get()?.shown.record.port.attr.pkey_tbl_len.into() {
            return Err(BEYOND_THE_TABLE);
        }
        non_null(into, "pkey")?.write(pkey.to_be());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(context: Ptr<Context>, number: u8, pkey: u16) -> c_int {
    let index = guard("ibv_get_pkey_index", || {
        let found = port(&context, number)?.pkeys.iter().position(|key| key.to_be() == pkey);
        found.ok_or(Failure::quiet(libc::ENOENT))
    });
    index.map_or(-1, |index| index as c_int)
}
