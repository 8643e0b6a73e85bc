//! The arguments of the prefix cache.

use std::path::PathBuf;

use redpoll::CacheOptions;

#[derive(clap::Args)]
#[command(next_help_heading = "Cache of prompts that have been read")]
pub struct CacheArgs {
    /// Memory for the cache, in MiB [default: 512, but none for a single prompt]
    #[arg(long, value_name = "MIB")]
    pub cache_size: Option<u32>,
    /// Also keep the cache in this folder, for later runs
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Space for the cache in that folder, in MiB [default: 4096]
    #[arg(long, value_name = "MIB", requires = "cache_dir")]
    cache_dir_size: Option<u32>,
}

impl CacheArgs {
    pub fn options(&self) -> CacheOptions {
        let mut options = CacheOptions::default();
        if let Some(mib) = self.cache_size {
            options = options.memory_bytes(u64::from(mib) << 20);
        }
        if let Some(folder) = &self.cache_dir {
            options = options.folder(folder);
        }
        if let Some(mib) = self.cache_dir_size {
            options = options.folder_bytes(u64::from(mib) << 20);
        }
        options
    }
}
