//! Tells the owners of objects that cannot be read, as after a downgrade, that they are being left alone.

use std::collections::HashSet;

use gleaner_crds::{Finding, conditions};
use kube::{Resource, api::DynamicObject};

use crate::{
    cluster::{Snapshot, Undecodable},
    writer::{self, Writer},
};

const WITH_CONDITIONS: [&str; 3] = ["TrainingJob", "OnlineInference", "OfflineInference"];

/// Those that have been made, by UID and generation.
#[derive(Default)]
pub struct Complaints(HashSet<(Option<String>, Option<i64>)>);

impl Complaints {
    pub async fn make(&mut self, writer: &Writer, snapshot: &Snapshot) -> usize {
        let made = std::mem::take(&mut self.0);
        for object in &snapshot.all.undecodable {
            let id = (object.metadata.uid.clone(), object.metadata.generation);
            if made.contains(&id) || complain(writer, snapshot, object).await.is_ok() {
                self.0.insert(id);
            }
        }
        snapshot.all.undecodable.len()
    }
}

async fn complain(writer: &Writer, snapshot: &Snapshot, object: &Undecodable) -> writer::Result {
    let Undecodable { resource, metadata, error } = object;
    tracing::warn!(resource.kind, metadata.namespace, metadata.name, error, "cannot decode an object");
    let effect = if resource.kind == "GleanerConfig" { "the mode is taken to be Disabled" } else { "it is left alone" };
    let message = format!("this release cannot read it, so {effect}: {}", &error[..error.floor_char_boundary(500)]);
    if WITH_CONDITIONS.contains(&resource.kind.as_str()) {
        let finding = Finding::new("Readable", false, "Undecodable", &message);
        let condition = conditions(vec![finding], &[], metadata.generation.unwrap_or(0), snapshot.now).remove(0);
        writer.add_condition(object, condition).await?;
    }
    let known = DynamicObject { types: None, metadata: metadata.clone(), data: Default::default() };
    writer.announce(&known.object_ref(resource), true, "Undecodable", message).await;
    Ok(())
}
