//! The GPU's types in a build without one. No device ever opens, so none of them has a value.

use std::convert::Infallible;

use redpoll_core::backend::SlotShape;
use redpoll_cpu::{Cpu, State as Memory};

use super::{Share, Upload};
use crate::{
    Result,
    arch::{Ledger, Loaded, Scratch},
};

#[derive(Clone)]
pub(crate) struct Device(Infallible);
pub(crate) type Offloaded = Device;
pub(crate) type Resident = Device;
pub(crate) struct Session(Infallible);

impl Device {
    pub fn open(_: Option<&str>, _: bool) -> Result<Option<Self>> {
        Ok(None)
    }

    pub fn new(device: Device, _: &[SlotShape]) -> Self {
        device
    }

    pub fn device(&self) -> &Device {
        self
    }

    pub fn adapter(&self) -> &str {
        match self.0 {}
    }

    pub fn check(&self) -> Result<()> {
        match self.0 {}
    }

    pub fn measure_bandwidth(&self) -> Result<f64> {
        match self.0 {}
    }

    pub fn with(self, _: Upload<'_>, _: &mut Ledger) -> Loaded<Self> {
        match self.0 {}
    }

    pub fn upload(weights: &Offloaded, _: &Memory, _: usize) -> Result<Self> {
        match weights.0 {}
    }

    pub fn download(&self, _: &mut Memory, _: usize) -> Result<()> {
        match self.0 {}
    }

    pub fn export_flat(&self, _: &mut [f32]) -> Result<()> {
        match self.0 {}
    }

    pub fn truncate(&mut self, _: usize) {
        match self.0 {}
    }

    pub fn serves(&self, _: &Offloaded) -> bool {
        match self.0 {}
    }
}

impl Session {
    pub fn new(weights: &Offloaded) -> Self {
        match weights.0 {}
    }

    pub fn begin<'a>(&mut self, _: impl Iterator<Item = Share<'a>>) -> Result<()> {
        match self.0 {}
    }

    pub fn run_layers<'a>(
        &mut self,
        _: impl Iterator<Item = Share<'a>>,
        _: &[u32],
        _: &Scratch<Cpu>,
    ) -> Result<()> {
        match self.0 {}
    }

    pub fn read_head(&mut self, _: &[u32], _: bool, _: &mut [f32]) -> Result<()> {
        match self.0 {}
    }

    pub fn hand_back(&mut self, _: &[u32], _: &mut Scratch<Cpu>) -> Result<()> {
        match self.0 {}
    }

    pub fn finish(&mut self) -> Result<()> {
        match self.0 {}
    }
}
