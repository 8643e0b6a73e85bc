//! The arguments of the prefix cache.

use std::path::PathBuf;

use redpoll::{CacheOptions, Model, Result, Scheduler};

#[derive(clap::Args)]
#[command(next_help_heading = "Cache of prompts that have been read")]
pub struct CacheArgs {
    /// Memory for the cache, in MiB [default: 512, but none for a single prompt]
    #[arg(long, value_name = "MIB")]
    cache_size: Option<u32>,
    /// Also keep the cache in this folder, for later runs
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Space for the cache in that folder, in MiB [default: 4096]
    #[arg(long, value_name = "MIB", requires = "cache_dir")]
    cache_dir_size: Option<u32>,
}

impl CacheArgs {
    /// Memory is of no use to a run that `has_one_prompt`.
    pub fn scheduler(&self, model: &Model, threads: usize, has_one_prompt: bool) -> Result<Scheduler> {
        let (scheduler, mut options) = (Scheduler::new(model, threads), CacheOptions::default());
        let memory = self.cache_size.or(has_one_prompt.then_some(0));
        if let Some(mib) = memory {
            options = options.memory_bytes(u64::from(mib) << 20);
        }
        if let Some(mib) = self.cache_dir_size {
            options = options.folder_bytes(u64::from(mib) << 20);
        }
        Ok(match &self.cache_dir {
            Some(folder) => scheduler.cache(&options.folder(folder))?,
            None if memory == Some(0) => scheduler,
            None => scheduler.cache(&options)?,
        })
    }
}
