//! Every test that needs DataFusion, in one binary, so that it is linked once.

mod cli;
mod crashes;
mod from_scratch;
mod large;
mod project;
mod slt;
mod stored_formats;
