//! Where callers leave jobs, and find what came of them.

use std::{
    any::Any,
    collections::{BTreeMap, HashMap, VecDeque},
    task::{Context, Poll, Waker},
};

use super::{Engine, EngineStats, StreamEvent};
use crate::{Error, ErrorKind, Model, Request, Reservation, Result, Runner, lock};

/// Names a job. Later jobs have greater tickets.
pub(super) type Ticket = u64;

/// A task's result, whose type only its [`Task`](super::Task) knows.
pub(super) type Outcome = Box<dyn Any + Send>;

pub(super) enum Job {
    Generate(Box<Request>),
    Work(Work),
}

/// What [`Engine::work`] was given.
pub(super) struct Work {
    pub model: Model,
    pub bytes: u64,
    pub slice: Slice,
}

pub(super) type Slice = Box<dyn FnMut(&mut Runner, usize) -> Result<Option<Outcome>> + Send>;

/// What a step leaves for a job's caller.
pub(super) enum Letter {
    Event(StreamEvent),
    Done(Outcome),
    Failed(Error),
}

impl Letter {
    fn is_last(&self) -> bool {
        match self {
            Self::Event(event) => matches!(event, StreamEvent::Finished(_)),
            Self::Done(_) | Self::Failed(_) => true,
        }
    }
}

pub(super) struct Inbox {
    letters: VecDeque<Letter>,
    /// Its last letter has come, though it may not have been read.
    has_ended: bool,
    waker: Option<Waker>,
    /// The memory of the job until it runs, and of its result from then on.
    held: Option<Reservation>,
}

impl Inbox {
    /// Returns the waker of a reader that waits for it.
    pub fn deliver(&mut self, letter: Letter) -> Option<Waker> {
        if !self.has_ended {
            // The budget no longer counts a failed reply, so what was not read of it has to go too.
            if matches!(&letter, Letter::Event(StreamEvent::Finished(Err(error))) if error.kind() == ErrorKind::OutOfMemory)
            {
                self.letters = VecDeque::new();
            }
            self.has_ended = letter.is_last();
            self.letters.push_back(letter);
        }
        self.waker.take()
    }

    pub fn hold(&mut self, reservation: Reservation) {
        self.held = Some(reservation);
    }

    pub fn is_waiting(&self) -> bool {
        self.letters.is_empty() && !self.has_ended
    }

    fn take(&mut self) -> Poll<Option<Letter>> {
        if self.is_waiting() { Poll::Pending } else { Poll::Ready(self.letters.pop_front()) }
    }
}

#[derive(Default)]
pub(super) struct Desk {
    pub next_ticket: Ticket,
    pub submitted: BTreeMap<Ticket, Job>,
    pub cancelled: Vec<Ticket>,
    /// One for each claim that has not been dropped.
    pub inboxes: HashMap<Ticket, Inbox>,
    /// These three are as the workshop was when it was last left.
    pub stats: EngineStats,
    pub models: Vec<Model>,
    pub has_unfinished: bool,
    pub turns: super::turns::Turns,
}

impl Desk {
    pub fn has_work(&self) -> bool {
        self.has_unfinished || !self.submitted.is_empty()
    }

    pub fn inbox(&mut self, ticket: Ticket) -> &mut Inbox {
        self.inboxes.get_mut(&ticket).expect("an inbox lives as long as its claim")
    }
}

/// The right to a job's letters. Dropping it cancels the job.
pub(super) struct Claim {
    engine: Engine,
    pub ticket: Ticket,
}

impl Engine {
    /// Leaves jobs at the desk, all at once. One that was refused gets its error as its only letter.
    pub(super) fn leave(&self, jobs: Vec<Result<(Job, Reservation)>>) -> Vec<Claim> {
        let mut claims = Vec::new();
        let mut desk = lock(&self.shared().desk);
        for job in jobs {
            let ticket = desk.next_ticket;
            desk.next_ticket += 1;
            let mut inbox = Inbox { letters: VecDeque::new(), has_ended: false, waker: None, held: None };
            match job {
                Ok((job, held)) => {
                    inbox.hold(held);
                    desk.submitted.insert(ticket, job);
                }
                Err(error) => drop(inbox.deliver(Letter::Failed(error))),
            }
            desk.inboxes.insert(ticket, inbox);
            claims.push(Claim { engine: self.clone(), ticket });
        }
        self.shared().changed.notify_all();
        claims
    }
}

impl Claim {
    /// The next letter if it has come, or `None` after the last.
    pub fn look(&self) -> Poll<Option<Letter>> {
        lock(&self.engine.shared().desk).inbox(self.ticket).take()
    }

    /// [`look`](Self::look), after running one step or waiting a moment for another thread's.
    pub fn poll(&self) -> Poll<Option<Letter>> {
        self.engine.shared().advance_for(self.ticket).inbox(self.ticket).take()
    }

    pub fn wait(&self) -> Option<Letter> {
        loop {
            if let Poll::Ready(letter) = self.poll() {
                return letter;
            }
        }
    }

    /// [`look`](Self::look) for an asynchronous caller, which is woken by the next letter.
    pub fn poll_in(&self, context: &Context<'_>) -> Poll<Option<Letter>> {
        let shared = self.engine.shared();
        let mut desk = lock(&shared.desk);
        let inbox = desk.inbox(self.ticket);
        if inbox.is_waiting() {
            inbox.waker = Some(context.waker().clone());
            if !shared.options.has_own_thread {
                inbox.deliver(Letter::Failed(Error::invalid("awaiting needs an engine with its own thread")));
                desk.cancelled.push(self.ticket);
            }
        }
        desk.inbox(self.ticket).take()
    }

    pub fn cancel(&self) {
        let mut desk = lock(&self.engine.shared().desk);
        if !desk.inbox(self.ticket).has_ended {
            desk.cancelled.push(self.ticket);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut desk = lock(&self.engine.shared().desk);
        let inbox = desk.inboxes.remove(&self.ticket);
        let unbegun = desk.submitted.remove(&self.ticket);
        if unbegun.is_none() && inbox.as_ref().is_some_and(|inbox| !inbox.has_ended) {
            desk.cancelled.push(self.ticket);
        }
        // A task's closure may hold claims of its own, so the desk is unlocked before the job is dropped.
        drop(desk);
    }
}
