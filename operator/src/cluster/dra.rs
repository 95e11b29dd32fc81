//! The parts of `resource.k8s.io/v1` that the operator reads. k8s-openapi has that API only for Kubernetes 1.34 and later,
//! and these types keep the caches small.

use k8s_openapi::{
    ClusterResourceScope, NamespaceResourceScope,
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};
use serde::Deserialize;

pub const GROUP: &str = "resource.k8s.io";

macro_rules! kinds {
    ($($kind:ident, $plural:literal, $scope:ty;)*) => {$(
        impl k8s_openapi::Resource for $kind {
            const API_VERSION: &str = "resource.k8s.io/v1";
            const GROUP: &str = GROUP;
            const KIND: &str = stringify!($kind);
            const VERSION: &str = "v1";
            const URL_PATH_SEGMENT: &str = $plural;
            type Scope = $scope;
        }

        impl k8s_openapi::Metadata for $kind {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    )*};
}

kinds! {
    DeviceClass, "deviceclasses", ClusterResourceScope;
    ResourceSlice, "resourceslices", ClusterResourceScope;
    ResourceClaim, "resourceclaims", NamespaceResourceScope;
    ResourceClaimTemplate, "resourceclaimtemplates", NamespaceResourceScope;
}

#[derive(Clone, Debug, Deserialize)]
pub struct DeviceClass {
    pub metadata: ObjectMeta,
    pub spec: ClassSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ClassSpec {
    pub selectors: Vec<Selector>,
    /// A pod may ask for the class's devices by this resource, with no claim.
    pub extended_resource_name: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Selector {
    pub cel: Option<Cel>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Cel {
    pub expression: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ResourceSlice {
    pub metadata: ObjectMeta,
    pub spec: SliceSpec,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SliceSpec {
    pub node_name: Option<String>,
    pub pool: Pool,
    #[serde(default)]
    pub devices: Vec<Device>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Pool {
    /// Only the slices of a pool's highest generation count.
    pub generation: i64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Device {
    pub name: String,
    pub attributes: Attributes,
    pub capacity: Capacities,
    pub taints: Vec<Taint>,
}

/// NVIDIA's driver gives its devices these attributes.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Attributes {
    /// The type is `gpu`, `mig` or `vfio`.
    pub r#type: Attribute,
    pub uuid: Attribute,
    pub product_name: Attribute,
    #[serde(rename = "resource.kubernetes.io/pciBusID")]
    pub pci_bus_id: Attribute,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Attribute {
    pub string: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Capacities {
    pub memory: Option<Capacity>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Capacity {
    pub value: Quantity,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Taint {
    pub effect: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ResourceClaimTemplate {
    pub metadata: ObjectMeta,
    pub spec: TemplateSpec,
}

#[derive(Clone, Debug, Deserialize)]
pub struct TemplateSpec {
    pub spec: ClaimSpec,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ResourceClaim {
    pub metadata: ObjectMeta,
    pub spec: ClaimSpec,
    #[serde(default)]
    pub status: ClaimStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClaimSpec {
    pub devices: Requests,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Requests {
    pub requests: Vec<Request>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Request {
    pub exactly: Option<ExactRequest>,
    pub first_available: Vec<ExactRequest>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ExactRequest {
    pub device_class_name: String,
    /// The mode is `ExactCount` or `All`.
    pub allocation_mode: String,
    pub count: Option<u64>,
    pub admin_access: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ClaimStatus {
    pub allocation: Option<Allocation>,
    pub reserved_for: Vec<Consumer>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Consumer {
    pub resource: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Allocation {
    pub devices: Results,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Results {
    pub results: Vec<Allocated>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Allocated {
    pub driver: String,
    /// NVIDIA's driver names each pool after its node.
    pub pool: String,
    pub device: String,
    /// Admin access, as a monitor has it, takes the device from nobody.
    pub admin_access: bool,
}
