//! Turns a step into a command buffer.
//!
//! Whatever changes from token to token is in the uploaded parameters, so a decoding step nearly
//! always has the same plan as the one before. Its commands are therefore encoded ahead, while the
//! device runs that one, and the device does not wait for the encoding.

use crate::{Device, Result, lock, storage::Bound};

#[derive(PartialEq)]
pub(crate) enum Command {
    /// Copies bytes of the upload to the activations.
    Write { from: u64, to: u64, len: u64 },
    Dispatch {
        pipeline: wgpu::ComputePipeline,
        /// The offset of its parameters.
        params: u32,
        /// Its last bind group, as an index of [`Plan::resources`].
        resource: Option<usize>,
        groups: [u32; 3],
    },
}

/// All that a step's command buffer depends on.
#[derive(PartialEq)]
pub(crate) struct Plan {
    pub commands: Vec<Command>,
    pub resources: Vec<wgpu::BindGroup>,
    /// A staging buffer, and how much of it goes to `params`.
    pub upload: (wgpu::Buffer, u64),
    pub params: Bound,
    pub activations: Bound,
    pub vectors: Bound,
    /// A staging buffer, and the offset and length of the activations that go to it.
    pub download: Option<(wgpu::Buffer, u64, u64)>,
}

/// A plan that is already encoded.
pub(crate) struct Spare(Plan, wgpu::CommandBuffer);

impl Plan {
    /// Submits it for the recorder numbered `owner`. Needs [`Device::pin`].
    pub fn submit(self, device: &Device, owner: u64) -> Result<()> {
        let spare = lock(&device.0.spares).remove(&owner).filter(|spare| spare.0 == self);
        let dispatches = self.commands.iter().filter(|command| matches!(command, Command::Dispatch { .. }));
        device.count(|counts| {
            counts.dispatches += dispatches.count() as u64;
            counts.steps_encoded_ahead += u64::from(spare.is_some());
        });
        device.submit(spare.map_or_else(|| self.encode(device), |spare| Ok(spare.1))?)?;
        // A step that reads nothing is part of a prompt.
        if self.download.is_some() {
            let commands = self.encode(device)?;
            lock(&device.0.spares).insert(owner, Spare(self, commands));
        }
        Ok(())
    }

    fn encode(&self, device: &Device) -> Result<wgpu::CommandBuffer> {
        let is_dispatch = |command: &Command| matches!(command, Command::Dispatch { .. });
        device.encode(|encoder| {
            let (upload, activations) = (&self.upload.0, &self.activations.buffer);
            encoder.copy_buffer_to_buffer(upload, 0, &self.params.buffer, 0, self.upload.1);
            for commands in self.commands.chunk_by(|a, b| is_dispatch(a) && is_dispatch(b)) {
                match commands {
                    &[Command::Write { from, to, len }] => {
                        encoder.copy_buffer_to_buffer(upload, from, activations, to, len);
                    }
                    _ => self.encode_pass(encoder, commands),
                }
            }
            if let Some((download, offset, len)) = &self.download {
                encoder.copy_buffer_to_buffer(activations, *offset, download, 0, *len);
            }
        })
    }

    fn encode_pass(&self, encoder: &mut wgpu::CommandEncoder, commands: &[Command]) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_bind_group(1, &self.activations.group, &[]);
        pass.set_bind_group(2, &self.vectors.group, &[]);
        for command in commands {
            if let Command::Dispatch { pipeline, params, resource, groups: [x, y, z] } = command {
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, &self.params.group, &[*params]);
                if let Some(index) = resource {
                    pass.set_bind_group(3, &self.resources[*index], &[]);
                }
                pass.dispatch_workgroups(*x, *y, *z);
            }
        }
    }
}
