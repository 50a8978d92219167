//! Reads a crate's module tree, and resolves the paths of its `use` items.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ExprLit, Item, ItemMod, ItemUse, Lit, Meta, UseTree};

/// A module's path from the crate's root, which is the empty path.
pub(crate) type ModulePath = Vec<String>;

pub(crate) struct Crate {
    pub(crate) modules: BTreeMap<ModulePath, Module>,
}

#[derive(Default)]
pub(crate) struct Module {
    pub(crate) imports: Vec<Import>,
    /// The names of the items that the module defines.
    items: BTreeSet<String>,
}

/// One leaf of a `use` tree.
pub(crate) struct Import {
    /// The path as written. That of a glob import ends in `*`.
    pub(crate) path: Vec<String>,
    /// The name that it binds, or `*`.
    name: String,
}

/// The names whose lookup is under way. Globs and re-exports can lead back to one of them.
type Lookups = Vec<(ModulePath, String)>;

impl Crate {
    pub(crate) fn read(root: &Path) -> Self {
        let mut this = Self {
            modules: BTreeMap::new(),
        };
        let folder = root.parent().unwrap();
        this.add(Vec::new(), &parse(root), root, folder);
        this
    }

    /// Returns the modules that `path`, written in `from`, leads through: each re-exporting one, and
    /// last the one that it names or that defines the item. Returns `None` for another crate's path.
    pub(crate) fn resolve(&self, from: &[String], path: &[String]) -> Option<Vec<ModulePath>> {
        self.follow(from, path, &mut Lookups::new())
    }

    fn follow(
        &self,
        from: &[String],
        path: &[String],
        lookups: &mut Lookups,
    ) -> Option<Vec<ModulePath>> {
        let mut route = Vec::new();
        let mut current = from.to_vec();
        for (index, segment) in path.iter().enumerate() {
            match segment.as_str() {
                "crate" => current.clear(),
                "super" => _ = current.pop(),
                "self" | "*" => {}
                name => match self.look_up(&current, name, lookups) {
                    Some(found) => {
                        route.extend(found);
                        current = route.pop().unwrap();
                    }
                    None if index == 0 => return None,
                    // The name is an enum's variant, a macro's product, or another crate's item.
                    None => break,
                },
            }
        }
        route.push(current);
        Some(route)
    }

    /// Resolves one name in the module at `at`, with a result like that of [`Self::resolve`].
    fn look_up(&self, at: &[String], name: &str, lookups: &mut Lookups) -> Option<Vec<ModulePath>> {
        let child = [at, &[name.to_owned()]].concat();
        if self.modules.contains_key(&child) {
            return Some(vec![child]);
        }
        let module = &self.modules[at];
        if module.items.contains(name) {
            return Some(vec![at.to_vec()]);
        }
        let lookup = (at.to_vec(), name.to_owned());
        if lookups.contains(&lookup) {
            return None;
        }
        lookups.push(lookup);
        let named = module.imports.iter().find(|import| import.name == name);
        let found = if let Some(import) = named {
            self.follow(at, &import.path, lookups)
        } else {
            let mut globs = module.imports.iter().filter(|import| import.name == "*");
            globs.find_map(|glob| {
                let source = self.follow(at, &glob.path, lookups)?.pop()?;
                self.look_up(&source, name, lookups)
            })
        };
        lookups.pop();
        Some([vec![at.to_vec()], found?].concat())
    }

    /// Adds the module with these items, which are in `file`. Its children's files are in `folder`.
    fn add(&mut self, path: ModulePath, items: &[Item], file: &Path, folder: &Path) {
        let mut module = Module::default();
        for item in items {
            match item {
                Item::Mod(child) if is_test_only(&child.attrs) => {}
                Item::Mod(child) => self.add_child(&path, child, file, folder),
                item => {
                    module.items.extend(defined_name(item));
                    module.visit_item(item);
                }
            }
        }
        self.modules.insert(path, module);
    }

    fn add_child(&mut self, parent: &[String], child: &ItemMod, file: &Path, folder: &Path) {
        let name = child.ident.to_string();
        let own_folder = folder.join(&name);
        let flat_file = own_folder.with_extension("rs");
        let path = [parent, &[name]].concat();
        if let Some((_, items)) = &child.content {
            self.add(path, items, file, &own_folder);
        } else if let Some(relative) = child.attrs.iter().find_map(path_attribute) {
            let file = file.with_file_name(relative);
            self.add(path, &parse(&file), &file, file.parent().unwrap());
        } else if flat_file.is_file() {
            self.add(path, &parse(&flat_file), &flat_file, &own_folder);
        } else {
            let file = own_folder.join("mod.rs");
            self.add(path, &parse(&file), &file, &own_folder);
        }
    }
}

impl Module {
    fn add_imports(&mut self, tree: &UseTree, prefix: &[String]) {
        let with = |segment: String| [prefix, &[segment]].concat();
        let (mut path, rename) = match tree {
            UseTree::Path(step) => {
                return self.add_imports(&step.tree, &with(step.ident.to_string()));
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_imports(tree, prefix);
                }
                return;
            }
            UseTree::Name(leaf) => (with(leaf.ident.to_string()), None),
            UseTree::Rename(leaf) => (with(leaf.ident.to_string()), Some(leaf.rename.to_string())),
            UseTree::Glob(_) => (with("*".into()), None),
        };
        path.pop_if(|last| last == "self");
        let name = rename.or(path.last().cloned()).unwrap_or_default();
        self.imports.push(Import { path, name });
    }
}

/// Collects the `use` items, including those inside functions.
impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        if !is_test_only(&item.attrs) {
            self.add_imports(&item.tree, &[]);
        }
    }

    fn visit_item_fn(&mut self, item: &syn::ItemFn) {
        if !is_test_only(&item.attrs) {
            visit::visit_item_fn(self, item);
        }
    }
}

fn parse(file: &Path) -> Vec<Item> {
    let name = file.display();
    let source = fs::read_to_string(file).unwrap_or_else(|error| panic!("{name}: {error}"));
    let parsed = syn::parse_file(&source).unwrap_or_else(|error| panic!("{name}: {error}"));
    parsed.items
}

fn defined_name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        matches!(&attribute.meta, Meta::List(list)
            if list.path.is_ident("cfg") && list.tokens.to_string() == "test")
    })
}

/// Returns the value of `#[path = "..."]`.
fn path_attribute(attribute: &Attribute) -> Option<String> {
    let pair = attribute.meta.require_name_value().ok()?;
    match &pair.value {
        Expr::Lit(ExprLit {
            lit: Lit::Str(text),
            ..
        }) if pair.path.is_ident("path") => Some(text.value()),
        _ => None,
    }
}
