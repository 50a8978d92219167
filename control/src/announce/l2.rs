//! Holds addresses on the links that they belong to, as far as their seats allow.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ringway_host::{Address, Capability, Error, IpVersion, Link, Mac, Rtnetlink};

use super::Offers;
use super::election::{Ability, LIFETIME, Seat};
use super::wire::{Message, Wire};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Neighbourhood {
    routing: Rtnetlink,
    /// `announce_interface`.
    interface: Option<String>,
    links: Vec<Link>,
    /// The host's own addresses.
    subnets: Vec<Address>,
    /// Those that a predecessor has left on a device, until the first round has taken them on.
    heritage: Vec<Address>,
    is_first_round: bool,
    next_survey: Instant,
    wires: BTreeMap<(u32, IpVersion), Wire>,
    posts: BTreeMap<IpAddr, Post>,
}

struct Post {
    place: Place,
    seat: Seat,
    /// We have put the address on the device.
    is_present: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Place {
    device: u32,
    mac: Mac,
}

impl Neighbourhood {
    pub(super) fn open(interface: Option<String>) -> Result<Self, Error> {
        Capability::NetAdmin.require()?;
        Capability::NetRaw.require()?;
        let routing = Rtnetlink::open()?;
        let links = routing.links()?;
        let is_absent =
            |name: &&String| !(links.iter()).any(|l| l.name == **name && l.mac.is_some());
        if let Some(name) = interface.as_ref().filter(is_absent) {
            return Err(Error::NoEthernet(name.clone()));
        }
        Ok(Self {
            routing,
            interface,
            links,
            subnets: Vec::new(),
            heritage: Vec::new(),
            is_first_round: true,
            next_survey: Instant::now(),
            wires: BTreeMap::new(),
            posts: BTreeMap::new(),
        })
    }

    pub(super) fn holds(&self, ip: IpAddr) -> bool {
        self.posts.get(&ip).is_some_and(Post::is_held)
    }

    /// Trouble with one address does not hold up the others.
    pub(super) fn follow(&mut self, offers: &Offers) -> Result<(), Error> {
        let mut result = self.survey();
        let now = Instant::now();
        for (&(device, _), wire) in &self.wires {
            for Message { word, ip, from } in wire.receive() {
                if let Some(post) = self.posts.get_mut(&ip).filter(|p| p.place.device == device) {
                    post.seat.hear(word, from, now);
                }
            }
        }

        let (mut old, heritage) = (
            std::mem::take(&mut self.posts),
            std::mem::take(&mut self.heritage),
        );
        for (&ip, offer) in offers {
            let post = self.place(ip).map(|place| match old.entry(ip) {
                Entry::Occupied(known) if known.get().place == place => known.remove(),
                _ => Post::new(ip, place, &heritage, now),
            });
            result = result.and(post.and_then(|mut post| {
                let ability = match offer.is_due(post.is_held()) {
                    true => Ability::Serve,
                    false if offer.has_clients => Ability::Finish,
                    false => Ability::None,
                };
                let done = self.act(ip, &mut post, ability, now);
                self.posts.insert(ip, post);
                done
            }));
        }
        for (ip, mut post) in old {
            result = result.and(self.act(ip, &mut post, Ability::None, now));
        }
        result
    }

    fn act(
        &mut self,
        ip: IpAddr,
        post: &mut Post,
        ability: Ability,
        now: Instant,
    ) -> Result<(), Error> {
        let (Place { device, mac }, version) = (post.place, IpVersion::of(ip));
        let wire = match self.wires.entry((device, version)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(free) => free.insert(
                Wire::open(device, version)
                    .map_err(|error| Error::system(format!("listen for claims to {ip}"), error))?,
            ),
        };
        let word = post.seat.poll(ability, now);
        if word.is_some() && post.seat.is_occupied() {
            let held = self.routing.add_address(device, ip, Some(LIFETIME));
            post.is_present = held.is_ok();
            held?;
        } else if !post.seat.is_occupied() && std::mem::take(&mut post.is_present) {
            self.routing.remove_address(device, ip)?;
        }
        word.map_or(Ok(()), |word| {
            wire.send(Message {
                word,
                ip,
                from: mac,
            })
        })
        .map_err(|error| Error::system(format!("tell the link about {ip}"), error))
    }

    /// Without a carrier we would hear no one, and take every address.
    fn place(&self, ip: IpAddr) -> Result<Place, Error> {
        if self.subnets.iter().any(|own| own.network.addr() == ip) {
            return Err(Error::OwnAddress(ip));
        }
        let is_meant = |link: &&Link| match &self.interface {
            Some(name) => link.name == *name,
            None => (self.subnets.iter())
                .any(|own| own.device == link.index && own.network.contains(&ip)),
        };
        let mut usable = self.links.iter().filter(is_meant);
        let place = usable.find_map(|link| {
            let (device, mac) = (link.index, link.mac.filter(|_| link.is_running)?);
            Some(Place { device, mac })
        });
        place.ok_or(Error::NoLink(ip))
    }

    fn survey(&mut self) -> Result<(), Error> {
        if Instant::now() < self.next_survey {
            return Ok(());
        }
        self.next_survey = Instant::now() + SURVEY_INTERVAL;
        let (mut links, all) = (self.routing.links()?, self.routing.addresses()?);
        let is_held = |found: &Address| {
            found.lifetime <= LIFETIME && found.network == found.network.addr().into()
        };
        let (held, subnets): (Vec<_>, Vec<_>) = all.into_iter().partition(is_held);
        if std::mem::take(&mut self.is_first_round) {
            self.heritage = held;
        }
        links.retain(|link| {
            self.interface.as_ref() == Some(&link.name)
                || subnets.iter().any(|own| own.device == link.index)
        });
        (self.wires).retain(|&(device, _), _| links.iter().any(|link| link.index == device));
        (self.links, self.subnets) = (links, subnets);
        Ok(())
    }
}

impl Post {
    fn new(ip: IpAddr, place: Place, heritage: &[Address], now: Instant) -> Self {
        let is_it = |left: &Address| left.device == place.device && left.network.addr() == ip;
        let (mut seat, is_present) = (Seat::new(ip, place.mac, now), heritage.iter().any(is_it));
        if is_present {
            seat.inherit(now);
        }
        Self {
            place,
            seat,
            is_present,
        }
    }

    fn is_held(&self) -> bool {
        self.is_present && self.seat.is_held()
    }
}
