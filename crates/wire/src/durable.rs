use std::io::{self, Write};
use std::path::Path;

/// Replaces a file in one step that survives a power cut. Its folder is made if need be.
pub fn write_durably(path: &Path, content: &[u8]) -> io::Result<()> {
    let (path, draft) = (std::path::absolute(path)?, path.with_extension("draft"));
    let folders = || path.ancestors().skip(1);
    let missing = folders().take_while(|it| !it.exists()).count();
    folders().take(1).try_for_each(fs_err::create_dir_all)?;
    let mut file = fs_err::File::create(&draft)?;
    file.write_all(content)?;
    file.sync_data()?;
    fs_err::rename(draft, &path)?;
    folders().take(1 + missing).try_for_each(|folder| fs_err::File::open(folder)?.sync_all())
}
