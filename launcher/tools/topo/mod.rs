//! Renders hosts' topologies for `rcx topo`, as a drawing or as JSON.

mod drawing;
mod json;

pub use self::drawing::draw;
pub use self::json::describe;
