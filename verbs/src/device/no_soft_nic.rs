//! Takes the place of `soft_nic.rs` in a build without the soft NIC. The soft NIC's variables then mean
//! nothing here, and still reach the C library of `ferroce run`.

use super::DeviceBuilder;
use crate::backend;
use ferroce_driver::{DeviceInfo, Error, Result, check_variables, fill, parse_address};

pub(super) use ferroce_driver::hardware::survey;

impl DeviceBuilder {
    pub(super) fn fill_soft_settings_and_addr(&mut self) -> Result<()> {
        check_variables();
        fill(&mut self.addr, "FERROCE_ADDR", parse_address)
    }
}

pub(super) fn descriptions() -> Vec<DeviceInfo> {
    Vec::new()
}

pub(super) struct Candidates;

impl Candidates {
    pub(super) fn new(_: &DeviceBuilder, _: Option<&str>) -> Result<Self> {
        Ok(Self)
    }

    pub(super) fn why_asked_for(&self) -> Option<&'static str> {
        None
    }

    pub(super) fn names(&self) -> impl Iterator<Item = String> {
        std::iter::empty()
    }

    pub(super) fn infos(&self) -> &[DeviceInfo] {
        &[]
    }

    pub(super) fn take_address_error(&mut self) -> Option<Error> {
        None
    }

    pub(super) fn open(self, _: usize, _: &mut Vec<String>) -> Result<backend::Device> {
        unreachable!("there is no candidate to choose")
    }
}
