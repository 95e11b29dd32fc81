//! Tells the owners of objects that cannot be read, as after a downgrade, that they are being left alone.

use std::{cell::RefCell, collections::HashSet, rc::Rc};

use gleaner_crds::{ConditionUpdate, conditions};
use kube::{Resource, api::DynamicObject};

use crate::{
    cluster::{Snapshot, Undecodable},
    pass::Pass,
    writer::{self, Writer},
};

const WITH_CONDITIONS: [&str; 4] = ["TrainingJob", "OnlineInference", "OfflineInference", "ScheduledInference"];

/// Each object is reported once for each generation. The set holds the UIDs and generations that have been reported.
#[derive(Default)]
pub struct Complaints(Rc<RefCell<HashSet<Version>>>);

type Version = (Option<String>, Option<i64>);

impl Complaints {
    pub async fn make(&self, pass: &mut Pass<'_>) {
        let objects = pass.snapshot.all.undecodable.clone();
        let version = |object: &Undecodable| (object.metadata.uid.clone(), object.metadata.generation);
        self.0.borrow_mut().retain(|made| objects.iter().any(|object| version(object) == *made));
        pass.count_failures(objects.len());
        for object in objects.into_iter().filter(|object| !self.0.borrow().contains(&version(object))) {
            let made = self.0.clone();
            let action =
                format!("complain of {} {}", object.resource.kind, object.metadata.uid.as_deref().unwrap_or_default());
            pass.start_action(action, async move |writer, snapshot| {
                complain(writer, snapshot, &object).await.inspect(|()| _ = made.borrow_mut().insert(version(&object)))
            })
            .await;
        }
    }
}

async fn complain(writer: &Writer, snapshot: &Snapshot, object: &Undecodable) -> writer::Result {
    let Undecodable { resource, metadata, error } = object;
    tracing::warn!(resource.kind, metadata.namespace, metadata.name, error, "cannot decode an object");
    let effect = if resource.kind == "GleanerConfig" { "the mode is taken to be Disabled" } else { "it is left alone" };
    let message = format!("this release cannot read it, so {effect}: {}", &error[..error.floor_char_boundary(500)]);
    if WITH_CONDITIONS.contains(&resource.kind.as_str()) {
        let condition = ConditionUpdate::new("Readable", false, "Undecodable", &message);
        let condition = conditions(vec![condition], &[], metadata.generation.unwrap_or(0), snapshot.now).remove(0);
        writer.add_condition(object, condition).await?;
    }
    let known = DynamicObject { types: None, metadata: metadata.clone(), data: Default::default() };
    writer.announce(&known.object_ref(resource), true, "Undecodable", message).await;
    Ok(())
}
