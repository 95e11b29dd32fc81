use std::path::Path;

use gleaner_crds::manifests;
use serde_json::Value;

#[test]
fn the_committed_manifests_match_the_types() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    for (path, text) in manifests::files().unwrap() {
        let committed = std::fs::read_to_string(root.join(&path)).unwrap_or_default();
        assert!(committed == text, "{path} has drifted from the types; run `make crds`");
    }
}

#[test]
fn each_definition_fits_a_client_side_apply() {
    for definition in manifests::definitions().unwrap() {
        let size = definition.to_string().len();
        assert!(size < 250 * 1024, "{} takes {size} bytes", definition["metadata"]["name"]);
    }
}

#[test]
fn every_field_of_ours_has_a_description() {
    fn check(schema: &Value, path: &str) {
        let schema = schema.get("items").unwrap_or(schema);
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            assert!(field["description"].is_string(), "{path}.{name} has no description");
            if name != "template" && name != "volumes" {
                check(field, &format!("{path}.{name}"));
            }
        }
    }
    for definition in manifests::definitions().unwrap() {
        let kind = definition["spec"]["names"]["kind"].as_str().unwrap();
        check(&definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"], kind);
    }
}
