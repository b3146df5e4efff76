//! Work shared between threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Runs `work` on this thread and `count - 1` more, and returns the first error once all are done.
pub fn on_threads<E: Send>(count: usize, work: impl Fn() -> Result<(), E> + Sync) -> Result<(), E> {
    std::thread::scope(|scope| {
        let helpers: Vec<_> = (1..count).map(|_| scope.spawn(&work)).collect();
        work()?;
        helpers.into_iter().try_for_each(|helper| {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}

/// Ignores poisoning: the panic that caused it ends the work anyway.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
