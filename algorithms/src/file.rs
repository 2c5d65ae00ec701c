//! A proven MSCCL file.

use crate::generate::Outline;
use crate::{Layout, Plan, Request, Shape};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FileAlgorithm(Box<std::convert::Infallible>);

impl FileAlgorithm {
    pub fn name(&self) -> &str {
        match *self.0 {}
    }
    pub fn plan(&self, _: u32) -> &Plan {
        match *self.0 {}
    }
    pub fn shape(&self) -> Shape {
        match *self.0 {}
    }
    pub fn fits(&self, _: &Request) -> bool {
        match *self.0 {}
    }
    pub(crate) fn outline(&self, _: &Layout) -> Outline {
        match *self.0 {}
    }
}

impl std::fmt::Display for FileAlgorithm {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(self.name())
    }
}
