//! Work other than generating, such as embedding.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll},
};

use super::{
    Engine,
    desk::{Claim, Job, Letter, Outcome, Slice, Work},
};
use crate::{Error, Model, Result, Runner};

/// The result of [`Engine::work`] or [`Engine::embed`], when it comes. Dropping it cancels the work.
///
/// It can be awaited if the engine has its [own thread](crate::EngineOptions::own_thread).
pub struct Task<T> {
    claim: Claim,
    result: PhantomData<fn() -> T>,
}

impl<T: Send + 'static> Task<T> {
    pub(super) fn start(
        engine: &Engine,
        model: &Model,
        bytes: u64,
        mut slice: impl FnMut(&mut Runner, usize) -> Result<Option<T>> + Send + 'static,
    ) -> Self {
        let slice: Slice =
            Box::new(move |runner, rows| Ok(slice(runner, rows)?.map(|result| Box::new(result) as Outcome)));
        let work = Work { model: model.clone(), bytes, slice };
        let budget = &engine.shared().budget;
        let job =
            budget.check_possible("the request", bytes).map(|()| (Job::Work(work), budget.reservation()));
        Self { claim: engine.leave(vec![job]).remove(0), result: PhantomData }
    }

    /// The result if there is one, after running one step or waiting up to 50 ms for another thread's.
    pub fn poll(&self) -> Poll<Result<T>> {
        self.claim.poll().map(result_in)
    }

    /// Waits for the result.
    pub fn wait(&self) -> Result<T> {
        result_in(self.claim.wait())
    }
}

fn result_in<T: 'static>(letter: Option<Letter>) -> Result<T> {
    match letter {
        Some(Letter::Done(outcome)) => Ok(*outcome.downcast().expect("`start` boxed this type")),
        Some(Letter::Failed(error)) => Err(error),
        _ => Err(Error::invalid("the task has already ended")),
    }
}

impl<T: 'static> Future for Task<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.claim.poll_in(context).map(result_in)
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.claim.ticket).finish()
    }
}
