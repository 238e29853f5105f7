"""The steps of `stopwell.data.loader`, in order: files, column_roles, features, labeled_rows."""
