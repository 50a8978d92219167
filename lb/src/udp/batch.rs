//! Sending the lone datagrams of many flows together.
//!
//! GSO joins only the datagrams of one flow, so each of these would otherwise take a system call.
//! One that fails goes back to its flow, which deals with the error as with any other.

use super::Flows;
use super::flow::Route;
use super::turn_buffer::{DatagramList, Payload};
use crate::context::Context;
use crate::io::{Io, Outgoing, Result};
use crate::stats::Direction;

/// The batch's memory, which is kept from turn to turn.
#[derive(Default)]
pub(super) struct SendBatch {
    entries: Vec<Entry>,
    results: Vec<Result<()>>,
}

struct Entry {
    slot: u32,
    direction: Direction,
    route: Route,
    payload: Payload,
    /// The flow's list, which holds only `payload`.
    list: DatagramList,
}

impl Flows {
    pub(super) fn send_lone_datagrams<I: Io>(&mut self, cx: &mut Context<I>) {
        let SendBatch { entries, results } = &mut self.batch;
        for &slot in &self.touched {
            let Some(flow) = self.table.get(slot) else {
                continue;
            };
            for direction in Direction::ALL {
                if let Some(payload) = self.turn_buffer.only(flow.pending[direction])
                    && flow.may_batch(direction, cx.now)
                {
                    entries.push(Entry {
                        slot,
                        direction,
                        route: flow.route(direction),
                        payload: payload.clone(),
                        list: std::mem::take(&mut flow.pending[direction]),
                    });
                }
            }
        }
        let datagrams = entries.iter().map(|entry| {
            let Route { fd, to, from } = entry.route;
            let (buffer, range) = self.turn_buffer.locate(&entry.payload);
            Outgoing {
                fd,
                buffer,
                range,
                to,
                from,
            }
        });
        cx.io.send_batch(datagrams, results);
        for (entry, result) in entries.drain(..).zip(results.drain(..)) {
            let flow = self.table.flow(entry.slot);
            match result {
                Ok(()) => flow.count_sent(entry.direction, 1, entry.payload.len()),
                Err(_) => flow.pending[entry.direction] = entry.list,
            }
            if entry.direction == Direction::ToBackend {
                flow.batched_request = Some(result);
            }
        }
    }
}
