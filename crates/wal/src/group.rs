use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

/// Commits items in groups, on a thread of its own. There is no timer: a lone item goes at once,
/// and whatever arrives during one commit makes up the next.
pub struct GroupCommit<T> {
    queue: Option<Sender<T>>,
    thread: Option<JoinHandle<()>>,
}

impl<T: Send + 'static> GroupCommit<T> {
    pub fn start(mut commit: impl FnMut(Vec<T>) + Send + 'static) -> Self {
        let (queue, waiting) = channel();
        let thread = std::thread::spawn(move || {
            for first in &waiting {
                commit([first].into_iter().chain(waiting.try_iter()).collect());
            }
        });
        GroupCommit { queue: Some(queue), thread: Some(thread) }
    }

    /// The queue has no bound of its own. If a commit has panicked, the item is dropped.
    pub fn submit(&self, item: T) {
        let _ = self.queue.as_ref().map(|queue| queue.send(item));
    }
}

/// Waits for the items that were submitted.
impl<T> Drop for GroupCommit<T> {
    fn drop(&mut self) {
        self.queue = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
