//! The tc filters of a device.

use netlink_packet_core::NLM_F_DUMP;

use super::attributes::Attributes;
use super::client::Rtnetlink;
use crate::Error;

/// The handles of the `clsact` qdisc's ingress and egress side.
const PARENTS: [u32; 2] = [0xffff_fff2, 0xffff_fff3];
const TCMSG_LEN: usize = 20;

impl Rtnetlink {
    /// Lists the classifier of each filter on a device's ingress and egress, such as `bpf`.
    pub(crate) fn classifiers(&self, device: u32) -> Result<Vec<String>, Error> {
        let mut classifiers = Vec::new();
        for parent in PARENTS {
            // This is `struct tcmsg`: family, index, handle, parent and info.
            let query = [0, device, 0, parent, 0].map(u32::to_ne_bytes).concat();
            let read = |_, reply: &[u8]| {
                let attributes = Attributes(reply.get(TCMSG_LEN..).unwrap_or_default());
                classifiers.extend(attributes.text(libc::TCA_KIND));
            };
            self.0
                .for_each_reply(libc::RTM_GETTFILTER, NLM_F_DUMP, &query, read)
                .map_err(|error| Error::system("list tc filters", error))?;
        }
        Ok(classifiers)
    }
}
