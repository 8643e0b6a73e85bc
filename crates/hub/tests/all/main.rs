//! Downloads from mock hubs on the loopback interface.

mod choosing;
mod mock;
mod settings;
mod store;
mod transfers;
