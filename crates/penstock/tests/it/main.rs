//! Every test that needs DataFusion, in one binary, so that it is linked once.

mod change_feeds;
mod cli;
mod crashes;
mod disk;
mod faults;
mod from_scratch;
mod large;
mod lifecycle;
mod live;
mod log;
mod power_loss;
mod project;
mod random_views;
mod slt;
mod sources;
mod stored_formats;
mod tailer;
