//! Warnings and errors for settings that do not say what their author meant.
