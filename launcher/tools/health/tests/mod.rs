//! The conductor and the verdict on made-up fleets, whose answers come in any order.

mod fleets;
mod world;
