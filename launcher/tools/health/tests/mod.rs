//! The scheduler and the verdict on made-up clusters, whose answers come in any order.

mod fake;
mod verdicts;
